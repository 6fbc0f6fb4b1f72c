"""A model's weights, as they travel (`named_parameters()` in float32) and as users save them."""

import hashlib
import json
import math
import pickle
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, cast, get_args

import numpy as np
import safetensors
import torch

from fedasr.errors import InputError, failing_as
from fedasr.models.layout import Shapes

Weights = Mapping[str, torch.Tensor]
Sends = Literal["weights", "differences"]
_VALUES_READ = 2**22
_DEVIATIONS = 6
_NEAR = 0.1
ORDER = "order"
"""A safetensors file sorts its names. Metadata under this key restores their order."""


class LazyWeights(Weights):
    """These weights fetch a tensor each time it is asked for, so no whole model is held twice."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], torch.Tensor]) -> None:
        self._names, self._fetch = dict.fromkeys(names), fetch

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def weights_of(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Views, not copies. Unlike `state_dict()`, a tied tensor appears once."""
    return {name: parameter.detach() for name, parameter in network.named_parameters()}


def trainable_weights(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: p.detach() for name, p in network.named_parameters() if p.requires_grad}


def load_weights(network: torch.nn.Module, weights: Weights) -> None:
    own = weights_of(network)
    torch._foreach_copy_(list(own.values()), [weights[n].to(t.device) for n, t in own.items()])


def on_device(weights: Weights, device: str | torch.device) -> dict[str, torch.Tensor]:
    """Tensors that are there already are not copied."""
    return {name: tensor.to(device) for name, tensor in weights.items()}


def shapes_of(weights: Weights) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in weights.items()}


def hash_weights(weights: Weights) -> str:
    content = hashlib.sha256()
    for name, tensor in weights.items():
        content.update(f"{name}{tuple(tensor.shape)}".encode())
        content.update(tensor.cpu().contiguous().numpy().data)
    return content.hexdigest()


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """A sum is finite only if its terms are. A GPU is waited for once."""
    sums = [tensor.sum(dtype=torch.float32) for tensor in tensors]
    return not sums or bool(torch.stack(sums).isfinite().all())


def first_not_finite(weights: Weights) -> str | None:
    if all_finite(weights.values()):
        return None
    return next(name for name, tensor in weights.items() if not all_finite([tensor]))


def reply_fault(reply: Weights, sent: Weights, expected: Collection[str]) -> str | None:
    if odd := sorted(set(reply) ^ set(expected)):
        return f"the reply {'has an unknown tensor' if odd[0] in reply else 'lacks'} {odd[0]}"
    for name, tensor in reply.items():
        if tensor.shape != sent[name].shape:
            return f"{name} has shape {tuple(tensor.shape)}, not {tuple(sent[name].shape)}"
    return (broken := first_not_finite(reply)) and f"{broken} is not finite"


class RunningMean:
    """This does FedAvg in constant memory. It sums differences from W_g, which round less."""

    def __init__(self, start: Weights) -> None:
        self._start = start
        self._sums: dict[str, torch.Tensor] = {}
        self.total_weight = 0.0

    def add(self, weights: Weights, weight: float, sent: Weights | None = None) -> None:
        """`sent` is what these weights were trained from, if that is not the common start."""
        for name, tensor in weights.items():
            start = (sent or self._start)[name]
            delta = tensor.to(start.device) - start
            if name in self._sums:
                self._sums[name].add_(delta, alpha=weight)
            else:
                self._sums[name] = delta.mul_(weight)
        self.total_weight += weight

    def change(self) -> dict[str, torch.Tensor]:
        """The mean's difference from W_g, built in the memory of the sums."""
        sums, self._sums = self._sums, {}
        return {name: total.div_(self.total_weight) for name, total in sums.items()}


def parse_sends(text: str) -> Sends:
    if (choice := str(text).strip().lower()) not in get_args(Sends):
        raise InputError(f"sends is {text!r}. Choose weights or differences.")
    return cast(Sends, choice)


def contradiction(sends: Sends, before: Weights, reply: Weights) -> str | None:
    """Weights hold W_g once, and differences not at all. Under heavy noise it may not show."""
    pairs, count = [], 0
    for name in reply:
        if count < _VALUES_READ and (start := before[name]).shape == (sent := reply[name]).shape:
            pairs.append(torch.stack([t.flatten()[:_VALUES_READ].double() for t in (start, sent)]))
            count += pairs[-1].shape[1]
    if not pairs or not (both := torch.hstack(pairs))[0].any():
        return None
    start, sent = both
    share = float(start @ sent / (start @ start))
    error = float((sent - share * start).norm() / start.norm()) / math.sqrt(count)
    expected, other = (1, "differences") if sends == "weights" else (0, "weights")
    # Where W_g is itself a sum of updates, a true difference may hold any share of it.
    is_other = sends == "weights" or abs(share - 1) <= max(_NEAR, _DEVIATIONS * error)
    if is_other and abs(share - expected) > max(abs(share - (1 - expected)), _DEVIATIONS * error):
        return f'it holds {other}, not {sends}. Say so with sends="{other}" or --sends {other}'
    return None


def open_weights(path: Path) -> Weights:
    """Opens a .safetensors or .npz file, or a model's folder. No code in them is ever run."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    paths = [path]
    if path.is_dir():
        # Beside its weights, MMS has a file of adapters for each of its languages.
        whole = [p for p in path.glob("*.safetensors") if not p.name.startswith("adapter.")]
        paths = sorted(whole or path.glob("pytorch_model*.bin"))
    if not paths or not (path.is_dir() or path.suffix.lower() in (".safetensors", ".npz")):
        raise InputError(
            f"{path} must be a .safetensors or .npz file, or a model's folder. "
            "Loose pickles such as .pt and .bin are never opened."
        )
    # A ChainMap lists the names of its last mapping first.
    return ChainMap(*map(open_tensors, reversed(paths)))  # type: ignore[arg-type]


def open_tensors(path: Path) -> Weights:
    with failing_as(f"{path} cannot be read", Exception), refusing_code(path):
        if (suffix := path.suffix.lower()) == ".bin":
            return dict(torch.load(path, map_location="cpu", weights_only=True).items())
        return _npz(path) if suffix == ".npz" else _safetensors(path)


@contextmanager
def refusing_code(source: object) -> Iterator[None]:
    """PyTorch's own message would advise running the code."""
    try:
        yield
    except pickle.UnpicklingError as error:
        raise InputError(f"{source} has weights that are damaged or more than tensors.") from error


def _safetensors(path: Path) -> Weights:
    file = safetensors.safe_open(path, "pt")
    order = (file.metadata() or {}).get(ORDER)
    names = json.loads(order) if order else file.keys()
    if set(names) != set(file.keys()):
        raise ValueError("its header is damaged")
    if "".join(names).isdigit():
        names = sorted(names, key=int)
    return LazyWeights(names, file.get_tensor)


def _npz(path: Path) -> Weights:
    arrays = np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False)
    # `np.savez(file, *arrays)` numbers them as Flower does, after a prefix.
    names = {name.removeprefix("arr_"): name for name in arrays.files}

    def fetch(name: str) -> torch.Tensor:
        with failing_as(f"{path}: {name} cannot be read", Exception):
            return torch.from_numpy(arrays[names[name]])

    return LazyWeights(names, fetch)
