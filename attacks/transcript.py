"""Attacks on what was said, and on the sound. Their features are personal data."""

import numpy as np
import torch
from torch.linalg import vector_norm

from attacks.featurizer import Featurizer, Stack, Tensors
from attacks.servers.server import Server
from fedasr.errors import AuditError, failing_as
from fedasr.hardware.machine import values_at_once
from fedasr.models.layout import DecoderInput, Layout
from fedasr.models.weights import LazyWeights

CHOICES = 4
"""So many token ids are kept for each position, as the best may be a marker and no word."""

_TINY = 1e-30
_CANDIDATES, _ROWS_SAMPLED = 100, 4000
# How much the first layer's evidence counts, in deviations, beside the embeddings' cosines.
_SPAN_WEIGHT = 0.03
_SHRINKAGE, _EIGENVALUE_FLOOR = 0.3, 0.3
# A token fits somewhat at any position, so most of its fit at the next few is taken off.
_AHEAD, _SHARE_TAKEN_OFF = 8, 0.8
# A used position stands out from those ahead by this share of the most that any does.
_USED_FROM = 0.2
# Past it, what lies outside the span is lost to rounding in float32.
_BEST_FIT = 1e7
_POSITIONS_SEARCHED, _UNUSED = 128, 16


class LabelSet(Featurizer):
    """This attack reads how each label's row of the output layer moved (Dang et al., 2021).

    Each row is set against the others. Training pushes the rows of all labels that were not said
    the same way.
    """

    def featurize_stack(self, stack: Stack) -> torch.Tensor | None:
        if not stack.layout.is_output(stack.name):
            return None
        rows = stack.delta.flatten(2)
        scales = 1 / _lengths(rows)
        common = _unit(scales.mT @ rows)
        return -(rows @ common.mT * scales).flatten(1).half()


class Reading(Featurizer):
    """This attack reads the token at each position of the decoder's input, in order.

    A position's gradient is added both to its own embedding and to its token's, so the two rows
    move alike. Also, the first layer's gradient spans that layer's inputs, so a token and position
    can be tested against it, as in DAGER (2024). That test alone serves for frozen embeddings.
    """

    def featurize_whole(self, tensors: Tensors, layout: Layout) -> torch.Tensor | None:
        """Each id plus one, so that zero stands for no token."""
        if (names := layout.decoder_input()) is None:
            return None
        tokens, positions = tensors(names.tokens), tensors(names.positions)
        moved = [d for d in (tensors(name).delta for name in names.projections) if d.any()]
        span = _Span(torch.cat(moved), tensors, names) if moved else None
        choices = positions.before.new_zeros((len(positions.before), CHOICES), dtype=torch.int32)
        if positions.delta.any() and torch.stack(tokens.delta.aminmax()).any():
            ids = _by_embeddings(tokens.delta, positions.delta, span)
        else:
            ids = span.search() if span else choices[:0]
        choices[: len(ids)] = ids + 1
        return choices

    def interpret(self, rows: np.ndarray) -> list[list[list[int]]]:
        return [
            [(ids - 1).tolist() for ids in row.reshape(-1, CHOICES) if ids.any()] for row in rows
        ]


class _Span:
    def __init__(self, gradient: torch.Tensor, tensors: Tensors, names: DecoderInput) -> None:
        gradient = gradient.double() / gradient.abs().max()
        energies, basis = torch.linalg.eigh(gradient.T @ gradient)
        # Directions that the gradient lacks count the most. Signs blur the span, so none is cut.
        floor = _EIGENVALUE_FLOOR * energies.median().clamp(min=1e-9 * energies.max())
        self._outside = (basis * (floor / (energies.clamp(min=0) + floor)).sqrt()).float()
        self._tokens, self._positions, self._gain, self._bias = (
            tensors(name).before
            for name in (names.tokens, names.positions, names.norm_gain, names.norm_bias)
        )

    def scores(self, count: int, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(position, token) for the first positions, and how far each fit stands out."""
        # Past the last position, the first ones stand in.
        places = torch.arange(count + _AHEAD, device=ids.device) % len(self._positions)
        fits = self._fits(self._positions[places], self._tokens[ids])
        ahead = fits[1:].unfold(0, _AHEAD, 1).median(2).values
        return fits[:count] - _SHARE_TAKEN_OFF * ahead, fits[:count] - ahead

    def candidates(self, count: int, each: int) -> torch.Tensor:
        parts = self._tokens.split(values_at_once(self._tokens) // len(self._gain))
        fits = torch.hstack([self._fits(self._positions[:count], tokens) for tokens in parts])
        return fits.topk(min(each, fits.shape[1]), dim=1).indices.unique()

    def search(self) -> torch.Tensor:
        """Over the whole vocabulary, up to where the positions stop standing out."""
        count = min(_POSITIONS_SEARCHED, len(self._positions))
        ids = self.candidates(count, 2 * CHOICES)
        scores, contrasts = self.scores(count, ids)
        best = scores.topk(CHOICES, dim=1).indices
        contrast = contrasts.gather(1, best)[:, 0]
        margin = _USED_FROM * contrast.max()
        # In noise, the last positions stand out as much as any.
        if contrast[-_UNUSED:].median() >= margin:
            return best[:0]
        gains = (contrast - margin).clamp(max=margin).cumsum(0)
        return ids[best[: int(gains.argmax()) + 1]]

    def _fits(self, positions: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """The layer norm is multiplied out, so that no pair of position and token is ever built."""
        sides = [side - side.mean(1, keepdim=True) for side in (positions, tokens)]
        spread = (_squared_sums(*sides) / len(self._gain)).sqrt()

        def energy(places: torch.Tensor, words: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
            along = (places @ bias)[:, None] + words @ bias
            total = _squared_sums(places, words) + spread * (2 * along + spread * (bias @ bias))
            return total.clamp(min=_TINY)

        parts = [sides[0] * self._gain, sides[1] * self._gain, self._bias]
        ratios = energy(*parts) / energy(*(part @ self._outside for part in parts))
        return ratios.clamp(max=_BEST_FIT).log()


def _by_embeddings(
    tokens: torch.Tensor, positions: torch.Tensor, span: _Span | None
) -> torch.Tensor:
    lengths = positions.norm(dim=1)
    # The last positions are unused, so they show what noise or weight decay alone does.
    used = (lengths > 2 * lengths[-_UNUSED:].median()).nonzero()
    count = int(used.max()) + 1 if len(used) else 0
    if not count:
        return positions.new_zeros((0, CHOICES))
    places = _unit(positions[:count])
    cosines = (tokens @ places.T / _lengths(tokens)).T
    ids = cosines.topk(min(_CANDIDATES, len(tokens)), dim=1).indices.unique()
    if span:
        ids = torch.cat([ids, span.candidates(count, _CANDIDATES)]).unique()
    # Whitening takes out what the output layer adds to every token's row.
    sample = _unit(tokens[:: max(len(tokens) // _ROWS_SAMPLED, 1)])
    energies, basis = torch.linalg.eigh(sample.T @ sample)
    whiten = basis / (energies.clamp(min=0) + energies.mean() + _TINY).sqrt()
    places, rows = _unit(places @ whiten), _unit(_unit(tokens[ids]) @ whiten)
    overlap = places @ places.T + _SHRINKAGE * torch.eye(count, device=places.device)
    scores = torch.linalg.solve(overlap, places @ rows.T)
    if span:
        fits = span.scores(count, ids)[0]
        scores += _SPAN_WEIGHT * fits / fits.std(1, keepdim=True).clamp(min=_TINY)
    return ids[scores.topk(CHOICES, dim=1).indices]


def _lengths(rows: torch.Tensor) -> torch.Tensor:
    return vector_norm(rows, dim=-1, keepdim=True).clamp(min=_TINY)


def _unit(rows: torch.Tensor) -> torch.Tensor:
    return rows / _lengths(rows)


def _squared_sums(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return _lengths(one) ** 2 + _lengths(other).T ** 2 + 2 * one @ other.T


SAMPLES_KEPT = 30 * 16_000


class Sound(Featurizer):
    """This attack has the server rebuild the sound from an update.

    Its features are the rebuilt samples, and so are personal data.
    """

    def __init__(self, server: Server | None = None) -> None:
        self._server = server or Server()

    def of_server(self, server: Server) -> "Sound":
        return Sound(server)

    def featurize_whole(self, tensors: Tensors, layout: Layout) -> torch.Tensor:
        kept = torch.zeros(SAMPLES_KEPT, dtype=torch.float16)
        update = LazyWeights(layout.shapes, lambda name: tensors(name).delta)
        with failing_as("The server failed to rebuild the sound", fault=AuditError):
            if (sound := self._server.rebuild(update)) is not None and len(sound):
                samples = torch.as_tensor(sound).flatten()[:SAMPLES_KEPT]
                kept[: len(samples)] = samples / samples.abs().max().clamp(min=1)
        return kept

    def interpret(self, rows: np.ndarray) -> list[np.ndarray]:
        return [np.trim_zeros(row, "b").astype(np.float32) for row in rows]
