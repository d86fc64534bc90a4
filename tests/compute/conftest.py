"""The devices that the tests run on, and the libraries that they may lack."""

import os
import shutil
from importlib import import_module

import pytest

from fulltilt import Kernel
from fulltilt.compute.backends import clblast
from fulltilt.compute.devices import backend_for
from fulltilt.errors import InputError


@pytest.fixture(scope="session")
def missing():
    """Skips for lack of something that CI installs. There it fails instead, so that a broken install cannot hide."""
    return pytest.fail if os.environ.get("FULLTILT_TEST_ALL_BACKENDS") else pytest.skip


@pytest.fixture(scope="session", autouse=True)
def _driver_caches(pytestconfig, tmp_path_factory):
    """Out of the developer's home, but kept between runs: PoCL takes many seconds to compile CLBlast."""
    cache = getattr(pytestconfig, "cache", None)
    folder = cache.mkdir("drivers") if cache else tmp_path_factory.mktemp("drivers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POCL_CACHE_DIR", str(folder / "pocl"))
        patch.setenv("CUPY_CACHE_DIR", str(folder / "cupy"))
        patch.setenv("PYOPENCL_NO_CACHE", "1")
        yield


def opened(name, otherwise):
    try:
        return backend_for(name).id
    except InputError as error:
        reason = str(error)
    return otherwise(reason)


@pytest.fixture(scope="session")
def opencl(missing):
    return opened("opencl:0", missing)


@pytest.fixture(scope="session", params=["cpu", "opencl:0", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request, missing):
    return opened(request.param, pytest.skip if request.param == "cuda:0" else missing)


@pytest.fixture(scope="session")
def blas_device(device, missing):
    """A device that can multiply matrices."""
    if device.startswith("opencl"):
        try:
            clblast.library()
        except InputError as error:
            missing(str(error))
    return device


@pytest.fixture(scope="session")
def cupy(missing):
    """The real CuPy, which imports without a GPU."""
    try:
        return import_module("cupy")
    except ImportError:
        return missing("CuPy is not installed")


@pytest.fixture(scope="session")
def compile_with():
    """Makes a kernel for the CPU with the named C++ compiler."""

    def make(compiler, *arguments, **options):
        if not shutil.which(compiler):
            pytest.skip(f"{compiler} is not installed")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CXX", compiler)
            return Kernel(*arguments, device="cpu", **options)

    return make
