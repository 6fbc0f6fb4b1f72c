"""A pretend GPU. Its tensors lie in main memory, but behave as CUDA's do toward the others.

It refuses to mix devices, and counts what would make a real one wait or round to TF32. It does not
imitate autocast, CUDA's rounding or its random numbers.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_CUDA = torch.device("cuda:0")
_PROPERTIES = {"device": _CUDA, "is_cuda": True, "is_cpu": False}
# Their result, its shape or their error code has to reach the host.
_WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "unique", "masked_select", "linalg_eigh", "linalg_solve"),
}
_UNCHECKED = {"__set__", "_has_compatible_shallow_copy_type", "ctc_loss", "expand_as", "view_as"}


def _tensors(*nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _is_gpu(device):
    return str(device).startswith("cuda")


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = _is_gpu(device)


class PretendGpu(TorchFunctionMode):
    """A tensor is on it if its storage is, so views and parameters follow by themselves."""

    def __init__(self):
        super().__init__()
        self._storages, self._counts = weakref.WeakSet(), Counter()

    def spent(self):
        """Since the last call: `uploads`, `downloads`, the `bytes` of both, and other `waits`.

        Also the convolutions that cuDNN would run in `tf32`, and the `plans` of its attention.
        """
        counts, self._counts = self._counts, Counter()
        return counts

    def holds(self, tensor):
        return tensor.untyped_storage() in self._storages

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if handler := getattr(self, f"_on_{name.strip('_')}", None):
            return handler(function, *args, **kwargs)
        inputs = _tensors(args, kwargs)
        there = self._device_of(name, inputs[:1] if name.startswith("new_") else inputs)
        self._counts["waits"] += there and name in _WAITING
        if there and torch.backends.cudnn.enabled:
            self._as_cudnn(name, args)
        if kwargs.get("device") is not None and (there := _is_gpu(kwargs["device"])):
            kwargs["device"] = "cpu"
        if getattr(kwargs.get("generator"), "on_gpu", there) != there:
            raise RuntimeError(f"{name} got a generator of another device")
        result = function(*args, **kwargs)
        if there and name in ("tensor", "as_tensor", "new_tensor") and not self.holds(result):
            result = self._carried(result, True)
        return self._placed(result, there)

    def _as_cudnn(self, name, args):
        if name in ("conv1d", "conv2d"):
            self._counts["tf32"] += torch.backends.cudnn.allow_tf32
        if name == "scaled_dot_product_attention":
            self._counts["plans"] += torch.backends.cuda.cudnn_sdp_enabled()
        if name in ("lstm", "gru") and torch.is_grad_enabled() and not args[6]:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def _device_of(self, name, inputs):
        there = any(map(self.holds, inputs))
        if there and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU has no NumPy view")
        # CUDA takes a scalar from the host.
        strays = [tensor for tensor in inputs if tensor.ndim and not self.holds(tensor)]
        if there and strays and name not in _UNCHECKED:
            raise RuntimeError(f"{name} got tensors on two devices")
        return there

    def _placed(self, result, there):
        if there:
            self._storages.update(tensor.untyped_storage() for tensor in _tensors(result))
        return result

    def _count_copy(self, tensor, there):
        if tensor.numel():
            self._counts.update({"uploads" if there else "downloads": 1, "bytes": tensor.nbytes})

    def _carried(self, tensor, there):
        if self.holds(tensor) == there:
            return tensor
        self._count_copy(tensor, there)
        return self._placed(tensor.clone(), there)

    def _on_get(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in _PROPERTIES and self.holds(tensor):
            return _PROPERTIES[name]
        return self._placed(getter(tensor), self.holds(tensor))

    def _on_parse_to(self, parse, *args, **kwargs):
        return parse(*args, **kwargs)

    def _on_to(self, to, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = (_CUDA if self.holds(args[0]) else args[0].device, args[0].dtype)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if str(device) == "meta":
            return to(tensor, *args, **kwargs)
        there = self.holds(tensor) if device is None else _is_gpu(device)
        moved = self._carried(tensor, there)
        return self._placed(to(moved, dtype or tensor.dtype, copy=copy), there)

    def _on_cpu(self, _, tensor):
        return self._carried(tensor, False)

    def _on_cuda(self, _, tensor):
        return self._carried(tensor, True)

    def _on_copy(self, copy, target, source, **kwargs):
        if self.holds(target) != self.holds(source):
            self._count_copy(target, self.holds(target))
        return copy(target, source, **kwargs)

    def _on_getitem(self, access, tensor, index, *value):
        there, indices = self.holds(tensor), _tensors(index)
        self._device_of("indexing", [tensor, *_tensors(value), *filter(self.holds, indices)])
        for each in indices if there else ():
            self._carried(each, True)
            self._counts["waits"] += each.dtype == torch.bool
        return self._placed(access(tensor, index, *value), there)

    _on_setitem = _on_getitem

    def _on_register_post_accumulate_grad_hook(self, register, parameter, hook):
        """PyTorch switches a mode off inside the call that it handles, which here is `backward`."""

        def watched(parameter):
            with self:
                hook(parameter)

        return register(parameter, watched)


class Launches(TorchDispatchMode):
    """It counts the operations that are no views. On a GPU, each launches at least one kernel."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})


@contextmanager
def pretend_gpu():
    """Only fedasr is told of it. The libraries go by their tensors."""
    gpu = PretendGpu()
    fakes = {
        "fedasr.hardware.machine.has_gpu": lambda: True,
        "fedasr.hardware.machine._has_native_bf16": lambda cuda: False,
        "torch.cuda.current_device": lambda: 0,
        # A mode holds for one thread. Another joins it by choosing the device.
        "torch.cuda.device": lambda index: gpu,
        "torch.cuda.manual_seed": lambda seed: None,
        "torch.cuda.get_rng_state": lambda device: None,
        "torch.cuda.set_rng_state": lambda state, device: None,
        "torch.nn.RNNBase.flatten_parameters": lambda layer: None,
        "torch.Generator": _Generator,
    }
    with ExitStack() as stack:
        for name, fake in fakes.items():
            stack.enter_context(patch(name, fake))
        yield stack.enter_context(gpu)
