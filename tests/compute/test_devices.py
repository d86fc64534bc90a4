"""Finding devices, and what a machine is told when it lacks something."""

import dataclasses
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fulltilt as ft
from fulltilt.compute.backends import clblast
from fulltilt.compute.devices import backend_for
from fulltilt.errors import InputError

TRY_DEVICES = """
import sys
{preparation}
import fulltilt as ft
print([device.id for device in ft.devices()], "torch" in sys.modules)
for name in ("cuda", "opencl"):
    try:
        ft.to_device([1], name)
    except ValueError as error:
        print(error)
"""


def test_a_device_is_listed_and_has_one_back_end(device):
    (listed,) = (found for found in ft.devices() if found.id == device)
    assert listed.name
    assert listed.memory_bytes > 2**20
    backend = backend_for(listed)
    assert backend is backend_for(device) is backend_for(backend.kind)
    assert backend.device == listed
    assert all(isinstance(version, str) and version for version in backend.versions().values())


def test_the_cpu_comes_first_and_torch_can_name_it():
    assert backend_for(torch.device("cpu")).device == ft.devices()[0]


@pytest.mark.parametrize("name", ["gpu", "", "cpu:1", "cuda:-1", "opencl:x", None, 0])
def test_an_unknown_device_gets_the_choices(name):
    with pytest.raises(InputError, match="Choose one of: cpu"):
        ft.to_device([1], name)


def test_without_the_extras_the_cpu_remains(python):
    script = TRY_DEVICES.format(preparation="sys.modules['cupy'] = sys.modules['pyopencl'] = None")
    listed, cuda, opencl = python("-c", script).out.splitlines()
    assert listed == "['cpu'] False"
    assert "pip install cupy-cuda13x" in cuda
    assert "pip install pyopencl" in opencl


@pytest.mark.skipif(sys.platform != "linux", reason="drivers are hidden as Linux's loader allows")
@pytest.mark.usefixtures("cupy", "opencl")
def test_without_drivers_the_cpu_remains(python, tmp_path):
    result = python("-c", TRY_DEVICES.format(preparation=""), OCL_ICD_VENDORS=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    listed, cuda, opencl = result.out.splitlines()
    assert listed == "['cpu'] False"
    assert "NVIDIA's driver" in cuda
    assert "pocl-opencl-icd" in opencl


def test_without_clblast_only_products_are_refused(opencl, monkeypatch):
    monkeypatch.setattr(clblast, "_places", lambda: ["libclblast-absent.so"])
    clblast.library.cache_clear()
    array = ft.to_device(np.ones((2, 2), "f4"), opencl)
    with pytest.raises(InputError, match="apt install libclblast1"):
        array @ array
    assert float((array - array.sum()).sum()) == -12


def test_a_device_without_float64_says_so(opencl, monkeypatch):
    backend = backend_for(opencl)
    monkeypatch.setattr(backend, "device", dataclasses.replace(backend.device, has_float64=False))
    whole = ft.to_device([1, 2], opencl)
    for needs_float64 in (lambda: ft.to_device([1.0], opencl), lambda: whole / 2):
        with pytest.raises(InputError, match=r"opencl:0 .* has no float64.*float32"):
            needs_float64()


def test_the_manuals_examples_run():
    page = (Path(__file__).resolve().parents[2] / "docs" / "device-arrays.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    np.testing.assert_allclose(names["covariance"], np.cov(names["samples"].T), atol=1e-5)
    assert names["tensor"].tolist() == [5, 1, 1]
