"""The attack on the sound itself. The server that altered W_g knows how to read its updates."""

import numpy as np
import torch

from attacks.featurizer import Featurizer, Tensors
from attacks.servers.server import Server
from fedasr.errors import AuditError
from fedasr.models.layout import Layout
from fedasr.models.weights import LazyWeights

_SAMPLES_KEPT = 30 * 16_000


class Sound(Featurizer):
    """This attack has the server rebuild the sound from an update.

    Its features are the rebuilt samples, and so are personal data.
    """

    def __init__(self, server: Server | None = None) -> None:
        self._server = server or Server()

    def of_server(self, server: Server) -> "Sound":
        return Sound(server)

    def featurize_whole(self, tensors: Tensors, layout: Layout) -> torch.Tensor:
        kept = torch.zeros(_SAMPLES_KEPT, dtype=torch.float16)
        try:
            sound = self._server.rebuild(
                LazyWeights(layout.shapes, lambda name: tensors(name).delta)
            )
            if sound is not None:
                samples = torch.as_tensor(sound).flatten()[:_SAMPLES_KEPT]
                kept[: len(samples)] = (
                    samples / samples.abs().max().clamp(min=1) if len(samples) else 0
                )
        except Exception as error:
            raise AuditError(f"The server failed to rebuild the sound: {error!r}") from error
        return kept

    def interpret(self, rows: np.ndarray) -> list[np.ndarray]:
        return [np.trim_zeros(row, "b").astype(np.float32) for row in rows]
