"""Imports one framework, tells how it was built, and checks a small computation on each of its devices.

The numbers are small integers, which every precision holds exactly.
"""

# ruff: noqa: UP006, UP032, UP035
import importlib
import os
import re
from functools import partial
from typing import Any, Callable, Iterator, Tuple

Tell = Callable[..., None]
Devices = Iterator[Tuple[str, bool, Callable[[], None]]]  # the name, whether it is a GPU, and its check

MATRIX = [[1.0, 2.0], [3.0, 4.0]]
SQUARED = [7, 10, 15, 22]
CONVOLVED = [72] * 8 * 6 * 6  # 8 by 8 ones in 8 channels, with 8 filters of 3 by 3 ones
SETTINGS = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "TF_CPP_MIN_LOG_LEVEL": "0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYOPENCL_NO_CACHE": "1",
}


def ask(tell: Tell, name: str) -> None:
    os.environ.update(SETTINGS)
    devices = []
    try:
        framework = importlib.import_module(name)
        tell(imported=True, version=getattr(framework, "__version__", None))
        for device, is_gpu, check in globals()[name + "_devices"](framework, tell):
            tell(busy={"device": device, "is_gpu": is_gpu})
            try:
                check()
                failure = None
            except (Exception, SystemExit) as error:
                failure = describe(error)
            devices.append({"device": device, "is_gpu": is_gpu, "error": failure})
            tell(devices=devices, busy=None)
    except (Exception, SystemExit) as error:
        tell(error=describe(error))


def describe(error: BaseException) -> str:
    """Where a message holds a traceback, as TensorFlow's do, only its last cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if re.match(r"\w+Error: ", line)]
    return "{}: {}".format(type(error).__name__, "\n".join(causes[-1:] or lines))


def expect(values: Any, expected: Any) -> None:
    if len(values) != len(expected) or not all(abs(got - right) < 0.1 for got, right in zip(values, expected)):  # noqa: B905
        raise ArithmeticError("a wrong result, {} in place of {}".format(values[:4], expected[:4]))


def torch_devices(torch: Any, tell: Tell) -> Devices:
    def check(device: str) -> None:
        matrix = torch.tensor(MATRIX, device=device)
        expect((matrix @ matrix).flatten().tolist(), SQUARED)
        image, filters = torch.ones(1, 8, 8, 8, device=device), torch.ones(8, 8, 3, 3, device=device)
        expect(torch.nn.functional.conv2d(image, filters).flatten().tolist(), CONVOLVED)

    # The public functions for these two answer only where the GPU already works.
    internals = getattr(torch, "_C", None)
    if hasattr(internals, "_cuda_getArchFlags"):
        tell(archs=(torch._C._cuda_getArchFlags() or "").split() or None)
    if hasattr(internals, "_cudnn") and torch.version.cuda:
        tell(cudnn="{}.{}.{}".format(*torch._C._cudnn.getCompileVersion()))
    return each_torch_device(torch, check)


def each_torch_device(torch: Any, check: Callable[[str], None]) -> Devices:
    yield "cpu", False, partial(check, "cpu")
    if torch.version.cuda or getattr(torch.version, "hip", None):
        torch.cuda.init()  # raises the reason, where is_available() would only say no
    for kind in ("cuda", "xpu", "mps"):
        backend = getattr(torch.backends if kind == "mps" else torch, kind, None)
        if backend and backend.is_available():
            for index in range(1 if kind == "mps" else backend.device_count()):
                device = "{}:{}".format(kind, index)
                yield device, True, partial(check, device)


def torchvision_devices(torchvision: Any, tell: Tell) -> Devices:
    torch = importlib.import_module("torch")

    def check(device: str) -> None:
        boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [8, 8, 9, 9]], device=device)
        expect(torchvision.ops.nms(boxes, torch.tensor([3.0, 2, 1], device=device), 0.5).tolist(), [0, 2])

    return each_torch_device(torch, check)


def tensorflow_devices(tensorflow: Any, tell: Tell) -> Devices:
    build = tensorflow.sysconfig.get_build_info() if hasattr(tensorflow.sysconfig, "get_build_info") else {}
    if build.get("is_cuda_build"):
        archs = [arch for arch in build.get("cuda_compute_capabilities", []) if re.match("sm_|compute_", arch)]
        # On Windows they are parts of file names: 64_101 and 64_7.
        cuda = re.sub(r"^64_(\d+)(\d)$", r"\1.\2", str(build.get("cuda_version", "")))
        cudnn = str(build.get("cudnn_version", "")).replace("64_", "")
        tell(cuda=".".join(cuda.split(".")[:2]) or None, cudnn=cudnn or None, archs=archs or None)

    v1 = getattr(getattr(tensorflow, "compat", None), "v1", tensorflow)  # the interface that every release has
    config = v1.ConfigProto(allow_soft_placement=False)
    config.gpu_options.allow_growth = True

    def check(device: str) -> None:
        with v1.Graph().as_default(), v1.device(device), v1.Session(config=config) as session:
            # Fed in, since constants would be folded on the CPU.
            matrix, image = v1.placeholder("float32", [2, 2]), v1.placeholder("float32", [1, 8, 8, 8])
            results = [v1.matmul(matrix, matrix), v1.nn.conv2d(image, v1.ones([3, 3, 8, 8]), [1] * 4, "VALID")]
            squared, convolved = session.run(results, {matrix: MATRIX, image: [[[[1.0] * 8] * 8] * 8]})
        expect(squared.ravel().tolist(), SQUARED)
        expect(convolved.ravel().tolist(), CONVOLVED)

    with v1.Session(config=config) as session:
        devices = session.list_devices()
    for device in devices:
        if device.device_type in ("CPU", "GPU"):
            yield device.name.rpartition("device:")[2], device.device_type == "GPU", partial(check, device.name)


def jax_devices(jax: Any, tell: Tell) -> Devices:
    def check(device: Any) -> None:
        matrix = jax.device_put(importlib.import_module("numpy").array(MATRIX, "float32"), device)
        expect((matrix @ matrix).ravel().tolist(), SQUARED)

    for device in jax.devices():
        yield "{}:{}".format(device.platform, device.id), device.platform != "cpu", partial(check, device)


def cupy_devices(cupy: Any, tell: Tell) -> Devices:
    def check(index: int) -> None:
        with cupy.cuda.Device(index):
            matrix = cupy.array(MATRIX, "float32")
            expect((matrix[:, :, None] * matrix).sum(axis=1).ravel().tolist(), SQUARED)  # compiled by NVRTC

    for index in range(cupy.cuda.runtime.getDeviceCount()):
        yield "cuda:{}".format(index), True, partial(check, index)


def pyopencl_devices(cl: Any, tell: Tell) -> Devices:
    def check(device: Any) -> None:
        context = cl.Context([device])
        queue = cl.CommandQueue(context)
        source = "kernel void square(global int *out) { int i = get_global_id(0); out[i] = i * i; }"
        values = importlib.import_module("numpy").zeros(4, "int32")
        buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, values.nbytes)
        cl.Program(context, source).build().square(queue, values.shape, None, buffer)
        cl.enqueue_copy(queue, values, buffer)
        expect(values.tolist(), [0, 1, 4, 9])

    for platform in cl.get_platforms():
        try:
            devices = platform.get_devices()
        except cl.Error:  # a driver whose card is absent
            continue
        for device in devices:
            yield device.name.strip(), bool(device.type & cl.device_type.GPU), partial(check, device)
