"""What Windows lacks is not needed until CUDA C is to run on the CPU. This hides those things, and is not Windows."""

import subprocess
import sys

AS_ON_WINDOWS = """
import _ctypes, importlib, os, pkgutil, signal, sys
import filelock, numpy, pcpp, platformdirs, psutil  # they choose their own code by the real platform

has_opencl = importlib.util.find_spec("pyopencl") and importlib.import_module("pyopencl.array")
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
for module, names in [
    (os, "fork register_at_fork sched_getaffinity getuid killpg setsid sysconf uname"),
    (signal, "SIGKILL SIGHUP SIGALRM SIGUSR1"),
    (_ctypes, "dlclose"),
]:
    for name in names.split():
        vars(module).pop(name, None)

import fulltilt as ft
import fulltilt.compute

for found in pkgutil.walk_packages(fulltilt.compute.__path__, "fulltilt.compute."):
    if has_opencl or not found.name.endswith("kernels.opencl"):
        importlib.import_module(found.name)
print(ft.gather(ft.to_device([1, 2], ft.devices()[0]) * 2))
ft.Kernel("__global__ void k() {}", device="cpu")
"""


def test_arrays_work_and_cuda_c_on_the_cpu_names_what_to_do_instead():
    done = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS], capture_output=True, text=True)
    assert done.stdout == "[2 4]\n", done.stderr
    message = done.stderr.splitlines()[-1]
    assert all(words in message for words in ("FulltiltError", "Windows", "cuda:0", "WSL", "OpenCL C"))
