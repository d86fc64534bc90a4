"""Our calls into CuPy fit the real CuPy's signatures. NumPy stands in for the GPU, so this proves nothing about one."""

import inspect
import operator
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fulltilt as ft
from fulltilt.compute import devices
from fulltilt.errors import InputError


def signature_of(function):
    """Cython keeps a signature in the first line of the docstring, with C types before the names."""
    try:
        return inspect.signature(function)
    except ValueError:
        listed = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1].replace("\\*", "*")
        return inspect.signature(eval("lambda " + re.sub(r"\w+ (?=\w)", "", listed) + ": None"))


class Checked:
    """Stands for a part of CuPy. A name must exist in the real one, and a call must fit it."""

    def __init__(self, real, stand_ins, calls, name=""):
        self._real, self._stand_ins, self._calls, self._name = real, stand_ins, calls, name

    def __getattr__(self, name):
        found = getattr(self._real, name)
        if name == "null":
            return Stream(found, self._calls)
        return found if isinstance(found, str) else Checked(found, self._stand_ins, self._calls, name)

    def __call__(self, *arguments, **keywords):
        signature_of(self._real).bind(*arguments, **keywords)
        self._calls.append(self._name)
        if self._name == "from_external":
            return Stream(self._real(*arguments, **keywords), self._calls)
        return (self._stand_ins.get(self._name) or getattr(np, self._name))(*arguments, **keywords)


class Stream:
    def __init__(self, real, calls):
        self.real, self.calls = real, calls

    def __enter__(self):
        self.calls.append(f"enter {self.real.ptr}")
        return Checked(self.real, {"synchronize": lambda: None}, self.calls)

    def __exit__(self, *_):
        self.calls.append("exit")


@pytest.fixture
def card(cupy, monkeypatch):
    """Makes "cuda:1" a stand-in."""
    calls = []
    stand_ins = {
        "Device": lambda index: nullcontext(calls.append(f"device {index}")),
        "array": lambda values, order, blocking: np.array(values, order=order),
        "asnumpy": np.array,
        "driverGetVersion": lambda: 13020,
        "runtimeGetVersion": lambda: 13000,
        "getDeviceCount": lambda: 2,
        "getDeviceProperties": lambda index: {"name": b"Card %d" % index, "totalGlobalMem": 2**30},
    }
    monkeypatch.setitem(sys.modules, "cupy", Checked(cupy, stand_ins, calls))
    monkeypatch.setattr(devices, "_opened", {})
    return SimpleNamespace(backend=devices.backend_for("cuda:1"), calls=calls, stand_ins=stand_ins)


def test_the_check_refuses_a_wrong_call(card):
    cupy = card.backend.cupy
    for wrong in (lambda: cupy.add(1, 2, where=True), lambda: cupy.cuda.runtime.getDeviceProperties()):
        with pytest.raises(TypeError, match="argument"):
            wrong()
    with pytest.raises(AttributeError):
        cupy.cuda.Stream.from_torch  # noqa: B018


@pytest.mark.parametrize(
    "formula",
    ["-abs(x) + x.T", "(x - 1) * 2 / x", "x ** 3", "x ** 2.0", "x ** 0.5", "x.sum()", "x.T.sum(1)", "x @ x.T"],
)
def test_arithmetic(card, formula):
    values = np.array([[1, 2], [3, 4]], "i1")
    result = eval(formula, {"x": ft.to_device(values, "cuda:1")})
    np.testing.assert_array_equal(ft.gather(result), np.asarray(eval(formula, {"x": values})), strict=True)
    assert {call for call in card.calls if call.startswith("device")} == {"device 1"}


def test_empty_products_and_copies(card):
    empty = ft.to_device(np.ones((2, 0)), "cuda:1")
    assert ft.gather(empty @ empty.T).tolist() == [[0, 0], [0, 0]]
    assert ft.to_device(ft.to_device(np.eye(2), "cuda:1").T, "cuda:1").native.flags.c_contiguous


def test_the_cards_are_described(card):
    assert ft.devices()[2] == devices.Device("cuda:1", "Card 1", 2**30, has_float64=True)
    assert operator.itemgetter("cuda", "cuda driver")(card.backend.versions()) == ("13.0", "13.2")
    with pytest.raises(InputError, match=r"no cuda:2\. Choose one of: cpu, cuda:0, cuda:1"):
        ft.to_device([1], "cuda:2")


def test_work_follows_torchs_current_stream(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for handle in (0, 4096):
        streams = {1: SimpleNamespace(cuda_stream=handle)}
        monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
        card.backend.synchronize()
        assert card.calls[-3:] == [f"enter {handle}", "synchronize", "exit"]


def test_only_a_tensor_on_the_same_card_is_shared(card):
    values = np.ones(2)
    here, elsewhere = (
        SimpleNamespace(is_cuda=True, device=torch.device("cuda", index), detach=lambda: values) for index in (1, 0)
    )
    assert np.shares_memory(card.backend.adopt(here), values)
    assert card.backend.adopt(elsewhere) is None
    assert card.backend.adopt(torch.ones(2)) is None


def test_torchs_dlpack_request_fits(card, cupy):
    def export(**options):
        signature_of(cupy.ndarray.__dlpack__).bind(None, **options)
        return values.__dlpack__(**options)

    values = np.ones(2)
    array = ft.to_device(values, "cuda:1")
    array.native = SimpleNamespace(__dlpack__=export, __dlpack_device__=values.__dlpack_device__)
    assert torch.from_dlpack(array).data_ptr() == values.ctypes.data


def test_a_missing_cublas_says_what_to_install(card):
    def fail(*_):
        raise ImportError("libcublas.so.13: cannot open shared object file")

    card.stand_ins["matmul"] = fail
    array = ft.to_device([1.0], "cuda:1")
    with pytest.raises(InputError, match=r"libcublas.*pip install 'cupy-cuda1\dx\[ctk\]'"):
        array @ array
