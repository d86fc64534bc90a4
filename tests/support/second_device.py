"""A second device for PyTorch, which computes on the CPU. Importing this file makes it the process's accelerator.

Its tensors are plain ones with real values. Like CUDA, it refuses an operation that mixes its tensors with the CPU's.
It also notes each time that a real device would make the host wait. It shows nothing about CUDA's own libraries.
"""

import ctypes
import types
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten

DEVICE_TYPE = "second"
waits = []  # the name of each operation that needed the device's results, or blocked until it had its inputs
free_bytes = 1 << 30

_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These only describe memory, so the CPU's kernels serve any device.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "set_.source_Storage_storage_offset", "set_.source_Tensor")
_ACCEPT_CPU_INDICES = {aten.index, aten._index_put_impl_}
_READ_BY_HOST = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_device(tensor):
    """The same memory under this device's name, by way of the device field of a DLPack capsule."""
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    capsule = torch.utils.dlpack.to_dlpack(storage)
    ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _DLPACK_EXTENSION
    relabelled = torch._C._from_dlpack(capsule).untyped_storage()
    empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return empty.set_(relabelled, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_cpu(tensor):
    storage = tensor.untyped_storage()
    relabelled = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=tensor.dtype).set_(relabelled, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE_TYPE


def _run_on_cpu(operator, *args, **kwargs):
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        if operator.overloadpacket not in _ACCEPT_CPU_INDICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got one on the CPU")
        waits.append(str(operator))
    has_mask = operator.overloadpacket is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    if operator.overloadpacket in _READ_BY_HOST or has_mask:
        waits.append(str(operator))
    originals = {}

    def inward(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not _is_ours(value):
            return value
        twin = on_cpu(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)  # which may grow
        originals[id(twin)] = value, twin
        return twin

    def outward(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return _on_device(value)
        original, _ = originals[id(value)]
        return original if original.shape == value.shape else original.set_(_on_device(value))

    return tree_map(outward, operator(*tree_map(inward, args), **tree_map(inward, kwargs)))


def _copy(source, target, non_blocking=False):
    if _is_ours(source) != _is_ours(target) and not non_blocking:
        waits.append(f"copy to {target.device.type}")
    (on_cpu(target) if _is_ours(target) else target).copy_(on_cpu(source) if _is_ours(source) else source)
    return target


def _to_copy(tensor, *, device=None, non_blocking=False, **options):
    """PyTorch's own would ask for pinned memory."""
    return torch.empty_like(tensor, device=device, **options).copy_(tensor, non_blocking)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        tensor.set_(_on_device(torch.empty(size, dtype=tensor.dtype, memory_format=memory_format)))
    return tensor


def _clone_storage(storage, plain=torch.UntypedStorage.clone):
    """PyTorch's own, which `deepcopy` uses, needs an allocator, and a device written in Python has none."""
    if storage.device.type != DEVICE_TYPE:
        return plain(storage)
    return (
        torch._C._acc.create_empty_tensor((0,), torch.uint8)
        .set_(storage, 0, [len(storage)], [1])
        .clone()
        .untyped_storage()
    )


def _convolution_backward(upstream, x, weight, *settings):
    *geometry, wanted = settings
    biases = [upstream.shape[1]]
    return _run_on_cpu(aten.convolution_backward.default, upstream, x, weight, biases, *geometry, wanted)


def _channels(x, *vectors):
    return [0, *range(2, x.dim())], *(vector.view(-1, *[1] * (x.dim() - 2)) for vector in vectors)


def _batch_norm_stats(x, epsilon):
    variance, mean = torch.var_mean(x, *_channels(x), correction=0)
    return mean, (variance + epsilon).rsqrt()


def _batch_norm_gather_stats_with_counts(_, means, inverses, running_mean, running_variance, momentum, epsilon, counts):
    total, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - epsilon + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_variance.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + epsilon).rsqrt()


def _batch_norm_elemt(x, weight, bias, mean, inverse, _):
    _, mean, scale, shift = _channels(x, mean, inverse * weight, torch.zeros_like(mean) if bias is None else bias)
    return (x - mean) * scale + shift


def _batch_norm_backward_reduce(upstream, x, mean, inverse, *_):
    others, mean = _channels(x, mean)
    sums, products = upstream.sum(others), (upstream * (x - mean)).sum(others)
    return sums, products, products * inverse, sums.clone()


def _batch_norm_backward_elemt(upstream, x, mean, inverse, weight, sums, products, counts):
    vectors = mean, inverse * weight, sums / counts.sum(), products / counts.sum() * inverse**2
    _, mean, scale, offset, slope = _channels(x, *vectors)
    return (upstream - offset - (x - mean) * slope) * scale


def _install():
    module = types.SimpleNamespace(
        **dict.fromkeys(["is_available", "is_initialized"], lambda: True),
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        synchronize=lambda device=None: waits.append("synchronize"),
        mem_get_info=lambda device: (free_bytes, free_bytes),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Its random numbers come from the CPU's generator.
        **dict.fromkeys(["manual_seed", "manual_seed_all"], lambda seed: None),
        get_rng_state=lambda device: torch.get_rng_state(),
        set_rng_state=lambda state, device: None,
    )
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, module)
    torch.UntypedStorage.clone = _clone_storage
    torch.autograd.set_multithreading_enabled(False)
    fallbacks, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL", "PrivateUse1")
    fallbacks.fallback(_run_on_cpu, "PrivateUse1")
    for name in _VIEWS:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        kernels.impl(name, lambda *args, operator=operator: operator.redispatch(_ON_CPU, *args))
    kernels.impl("_copy_from", _copy)
    kernels.impl("_to_copy", _to_copy)
    kernels.impl("mse_loss", partial(_run_on_cpu, aten.mse_loss.default))  # its `out` form grows a scalar
    kernels.impl("resize_", _resize)
    kernels.impl("convolution_overrideable", lambda *args: _run_on_cpu(aten.convolution.default, *args))
    kernels.impl("convolution_backward_overrideable", _convolution_backward)
    for kernel in (
        *(_batch_norm_stats, _batch_norm_gather_stats_with_counts, _batch_norm_elemt),
        *(_batch_norm_backward_reduce, _batch_norm_backward_elemt),
    ):
        kernels.impl(kernel.__name__.lstrip("_"), kernel)  # PyTorch has these for CUDA only
    return fallbacks, kernels


libraries = _install()  # a registration lasts as long as its library
