"""Every private name of PyTorch's that fulltilt uses. No other module may spell one.

A name that this torch lacks is listed in `missing`, which turns the engine off. Importing never fails, and what `fit`
needs for one worker has a slower substitute.
"""

import functools
import importlib
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulltilt.engine.fallback import notice
from fulltilt.engine.mappings import is_privately_mapped
from fulltilt.errors import FulltiltError

missing: list[str] = []


def _find(name: str, substitute: Any = None) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise FulltiltError(f"This needs {name}, which torch {torch.__version__} lacks. Update fulltilt.")

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name.replace(":", "."))
        return substitute or refuse


class _Absent:
    """Stands for a class that is missing, so that it can still be subclassed and tested for."""


def _each(method: Callable[..., Any]) -> Callable[..., list[Any]]:
    def on_each(tensors: list[Tensor], *others: Any) -> list[Any]:
        columns = [other if isinstance(other, list) else [other] * len(tensors) for other in others]
        return list(map(method, tensors, *columns))

    return on_each


# The state of this thread.
function_mode_count: Callable[[], int] = _find("torch:_C._len_torch_function_stack")
function_mode_at: Callable[[int], object] = _find("torch:_C._get_function_stack_at")
push_function_mode: Callable[[object], None] = _find("torch:_C._push_on_torch_function_stack")
pop_function_mode: Callable[[], object] = _find("torch:_C._pop_torch_function_stack")
set_grad_enabled: Callable[[bool], None] = _find("torch:_C._set_grad_enabled")
is_autocast_enabled: Callable[[], bool] = _find("torch:_C._is_any_autocast_enabled")
backward_pass_number: Callable[[], int] = _find("torch:_C._current_graph_task_id")  # -1 outside one
is_graph_kept: Callable[[], bool] = _find("torch:_C._autograd._get_current_graph_task_keep_graph")
_will_run_node = _find("torch:_C._will_engine_execute_node")
dispatch_mode_count: Callable[[], int] = _find("torch:_C._len_torch_dispatch_stack")
dispatch_mode_at: Callable[[int], object] = _find("torch:_C._get_dispatch_stack_at")
is_tracing: Callable[[], bool] = _find("torch:_C._is_tracing")
is_profiling: Callable[[], bool] = _find("torch:autograd._profiler_enabled")
is_transform_active: Callable[[], bool] = _find("torch:_C._are_functorch_transforms_active")
is_forward_ad_enabled: Callable[[], bool] = _find("torch:_C._is_fwd_grad_enabled")
set_forward_ad_enabled: Callable[[bool], None] = _find("torch:_C._set_fwd_grad_enabled")
saved_tensor_hooks = functools.partial(_find("torch:_C._autograd._top_saved_tensors_default_hooks"), False)
without_function_modes = _find("torch:_C.DisableTorchFunction")
without_dispatch_modes = _find("torch:_C._DisableTorchDispatch")
compiler_callback: Callable[[], object] = _find("torch:_C._dynamo.eval_frame.get_eval_frame_callback")
has_global_module_hooks: Callable[[], bool] = _find("torch.nn.modules.module:_has_any_global_hook")
_find("torch.autograd.forward_ad:_current_level")
forward_ad_level: Callable[[], int] = functools.partial(getattr, torch.autograd.forward_ad, "_current_level")

# Classes.
DeviceMode: Any = _find("torch.utils._device:DeviceContext", _Absent)
DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", _Absent)
FakeTensor: Any = _find("torch._subclasses:FakeTensor", _Absent)
OPERATOR_CLASSES = _find("torch._ops:OpOverload", _Absent), _find("torch._ops:OpOverloadPacket", _Absent)

# Tensors.
POINTER = "_cdata"
_find(f"torch:Tensor.{POINTER}")
version: Callable[[Tensor], int] = operator.attrgetter("_version")
ALL_TRUE = [_find("torch:_is_all_true"), _find("torch:Tensor._is_all_true")]  # as distributions check their arguments
ASSERT = _find("torch:_assert")  # timm's layers check their shapes with it
# An optimizer's methods tell the profiler of themselves through these.
PROFILER_CALLS = [
    _find(f"torch:ops.profiler._record_function_{name}") for name in ("enter_new", "exit._RecordFunction")
]
from_dlpack: Callable[[object], Tensor] = _find("torch:_C._from_dlpack")
swap_tensors: Callable[[Tensor, Tensor], None] = _find("torch:_C._swap_tensor_impl")
use_count: Callable[[Tensor], int] = _find("torch:Tensor._use_count")
increment_versions: Callable[[list[Tensor]], None] = _find("torch:_C._increment_version")
foreach_copy: Callable[..., object] = _find("torch:_foreach_copy_", _each(Tensor.copy_))
foreach_add: Callable[..., object] = _find("torch:_foreach_add_", _each(Tensor.add_))
foreach_multiply: Callable[..., object] = _find("torch:_foreach_mul_", _each(Tensor.mul_))
foreach_norm: Callable[..., list[Tensor]] = _find("torch:_foreach_norm", _each(torch.linalg.vector_norm))
tree_flatten = _find("torch.utils._pytree:tree_flatten")
tree_unflatten = _find("torch.utils._pytree:tree_unflatten")
tree_map_only = _find("torch.utils._pytree:tree_map_only")

_HIDDEN_VERSION = "__dynamo_disable"  # where a function keeps the version of itself that the compiler skips

# Checkpointing. The first two are looked up in their module at each use, so they can be replaced there.
CHECKPOINT_FRAME, CHECKPOINT_HOOKS = "_CheckpointFrame", "_checkpoint_hook"
CheckpointFrame: Any = _find(f"torch.utils.checkpoint:{CHECKPOINT_FRAME}", _Absent)
CheckpointHooks: Any = _find(f"torch.utils.checkpoint:{CHECKPOINT_HOOKS}", _Absent)

# C functions that take a tensor's memory or identity, and tell no torch function mode.
UNANNOUNCED_FUNCTIONS = {"_make_subclass", "as_subclass", "set_", "_to_dlpack", "_to_dlpack_versioned"}

# PyTorch reserves this dispatch key for tensors whose values come later. It is visited before autograd.
DEFERRED_KEY = "DeferredInit"
ASSIGNMENT_CHECK = "_has_compatible_shallow_copy_type"  # the operator that an assignment to `.data` calls
_find(f"torch:ops.aten.{ASSIGNMENT_CHECK}")
_parse_key = _find("torch:_C._dispatch_key_parse")
_dispatch_keys = _find("torch:_C._dispatch_keys")
_lazy_clone, _storage_use_count = _find("torch:_lazy_clone"), _find("torch:_C._storage_Use_Count")
_KeySet = _find("torch:_C.DispatchKeySet")
_make_wrapper = _find("torch:Tensor._make_wrapper_subclass")
_refuse_data_access = _find("torch:_C._set_throw_on_mutable_data_ptr")
_call_at_key = _find("torch:ops.aten.batch_norm.default._op_dk"), _find("torch:_C.DispatchKey")
destroy_library: Callable[[torch.library.Library], None] = _find("torch.library:Library._destroy", id)

# For csrc/python/tensors.cpp, in its order.
FOR_THE_EXTENSION = (
    *(POINTER, "_backward_hooks", "_post_accumulate_grad_hooks"),
    *(from_dlpack, swap_tensors, use_count, _storage_use_count),
)
# The modules whose Python functions reach a mode through their own name for `handle_torch_function`.
DISPATCHING_MODULES = torch.nn.functional, torch.functional, _find("torch:_tensor")


class _Wrapper(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def hollow_tensor(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """A plain tensor that has no memory. Any operator on it reaches the fallback of `DEFERRED_KEY`."""
    with without_function_modes(), without_dispatch_modes(), torch.inference_mode(False):
        keys = _KeySet(_parse_key(DEFERRED_KEY))
        wrapper = _make_wrapper(_Wrapper, shape, strides, dtype=dtype, device="cpu", _extra_dispatch_keys=keys)
        hollow: Tensor = wrapper.data
        _refuse_data_access(hollow)
    return hollow


def may_share_memory(tensor: Tensor, is_borrowed: bool | None = None) -> bool:
    """For one whose storage cannot be resized: whether NumPy, or anything else outside PyTorch, may see its memory.

    `torch.load` makes such storages too. They own their memory, which only a copy-on-write clone tells. The
    weights that safetensors loads do not, but lie in a private mapping of their file.
    """
    storage = tensor.untyped_storage()
    if is_borrowed is None and (is_borrowed := getattr(storage, "_fulltilt_is_borrowed", None)) is None:
        try:
            _lazy_clone(tensor.detach())
            tensor.data_ptr()  # with the clone gone, this takes the memory back as it was
            is_borrowed = False
        except RuntimeError:
            is_borrowed = not (type(tensor) is nn.Parameter and is_privately_mapped(storage.data_ptr()))
        storage._fulltilt_is_borrowed = is_borrowed  # type: ignore[attr-defined]
    return is_borrowed or _storage_use_count(storage._cdata) > 2  # an array holds a tensor of its own


def is_hollow(tensor: Tensor) -> bool:
    return bool(_dispatch_keys(tensor).has(_parse_key(DEFERRED_KEY)))


def call_composite(overload: Any, *arguments: Any) -> Any:
    """PyTorch's own definition of an operator, whatever has been registered over it."""
    return overload._op_dk(_call_at_key[1].CompositeImplicitAutograd, *arguments)


def is_gradient_wanted(node: object) -> bool:
    """Whether the backward pass that is running leads through this node of autograd's graph, or asks for its input."""
    try:
        return bool(_will_run_node(node))
    except RuntimeError:  # how it answers for a leaf that `autograd.grad` was asked about
        return True


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def tensor_hooks(tensor: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those from `register_hook`, and those from `register_post_accumulate_grad_hook`."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def may_have_step_hooks(optimizer: Optimizer) -> bool:
    return not _can_see_step_hooks() or _has_step_hooks(optimizer)


def _has_step_hooks(optimizer: Optimizer) -> bool:
    module = sys.modules[Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)


@functools.cache
def _can_see_step_hooks() -> bool:
    """Apart from `fallback_reason`, since the first optimizer of a process takes over a second to make."""
    module, sample = sys.modules[Optimizer.__module__], torch.optim.SGD([torch.zeros(1)])
    own = sample.register_step_pre_hook, sample.register_step_post_hook
    shared = module.register_optimizer_step_pre_hook, module.register_optimizer_step_post_hook
    if not (can_see := _notices_each((*own, *shared), lambda: _has_step_hooks(sample))):
        report_unsupported("keeps an optimizer's hooks elsewhere", "updates the weights")
    return can_see


def note_step(optimizer: Optimizer) -> None:
    """Otherwise a scheduler warns that it was stepped first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def stop_loader_processes(batches: object) -> None:
    """Those of a DataLoader's iterator, if it has any. Otherwise they last until it is collected."""
    getattr(batches, "_shutdown_workers", tuple)()


def is_compiled(model: nn.Module) -> bool:
    """Whether this is what TorchScript or `torch.compile` made of a model."""
    wrapper = getattr(sys.modules.get("torch._dynamo"), "OptimizedModule", _Absent)
    return isinstance(model, (torch.jit.ScriptModule, wrapper))


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def eager_stance() -> tuple[object, str, Callable[[object], object]]:
    """A patch under which compiled code runs its Python. The compiler must be loaded."""
    frames = sys.modules["torch._dynamo.eval_frame"]
    stance = frames.DynamoStance("force_eager")
    return frames, "_stance", lambda _: stance


def load_compiler() -> None:
    """The first optimizer would load it, and it is half of torch's start-up."""
    with suppress(ImportError):
        importlib.import_module("torch._dynamo")


@contextmanager
def without_loading_the_compiler() -> Iterator[None]:
    """An optimizer's methods load it only to hide from it."""
    methods = [] if is_compiler_loaded() else [getattr(each, "__wrapped__", None) for each in vars(Optimizer).values()]
    plain = [each for each in methods if isinstance(each, FunctionType) and not hasattr(each, _HIDDEN_VERSION)]
    for function in plain:
        setattr(function, _HIDDEN_VERSION, function)
    try:
        yield
    finally:
        for function in plain:
            vars(function).pop(_HIDDEN_VERSION, None)


def captured_checkpoint() -> object:
    """The target that Dynamo gives a call of `checkpoint`."""
    return getattr(torch.ops.higher_order, "tag_activation_checkpoint", None)


# Only a CUDA build has these names. Where one is missing, recording fails, and the step runs without a graph.
def forget_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def abandon_graph_pool(device: int, pool: tuple[int, int]) -> None:
    """Raises RuntimeError unless a capture is still allocating from it."""
    torch._C._cuda_endAllocateToPool(device, pool)
    torch._C._cuda_releasePool(device, pool)


def gloo_options(address: str, timeout: timedelta) -> Any:
    """For one thread that listens on `address`."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [gloo.create_device(hostname=address)], 1, timeout
    return options


def nccl_options(timeout: timedelta) -> Any:
    options: Any = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


@functools.cache
def fallback_reason() -> str | None:
    """Why the engine cannot rely on this release of PyTorch."""
    if missing:
        return report_unsupported(f"lacks {missing[0]}")
    module, tensor = nn.Identity(), torch.zeros(1, requires_grad=True)
    on_modules = module.register_forward_hook, module.register_forward_pre_hook, module.register_full_backward_hook
    on_tensors = tensor.register_hook, tensor.register_post_accumulate_grad_hook
    if _notices_each(on_modules, lambda: has_hooks(module)) and _notices_each(
        on_tensors, lambda: any(tensor_hooks(tensor))
    ):
        return None
    return report_unsupported("keeps hooks elsewhere")


def report_unsupported(fault: str, work: str = "runs the model") -> str:
    reason = f"torch {torch.__version__} {fault}"
    notice("torch", f"{reason}, so PyTorch {work}. Update fulltilt, or install an older torch.")
    return reason


def _notices_each(registrars: Iterable[Callable[..., Any]], sees_a_hook: Callable[[], bool]) -> bool:
    """A name that still exists may have lost its meaning, so a safety check is tried on the real thing."""

    def notices(register: Callable[..., Any]) -> bool:
        with register(lambda *_: None):
            return sees_a_hook()

    try:
        return all(map(notices, registrars))
    except AttributeError:
        return False
