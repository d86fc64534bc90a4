import pytest
import torch

from fulltilt import _native
from fulltilt.engine import entry, extension
from fulltilt.engine.lazy import deferring, routing, trace, whole_calls
from fulltilt.engine.ops import attention, convolution, copies, epilogue, linear, pointwise, postponed, row_norm, volume

LIMITS = [
    (convolution, "NARROWEST_GROUP"),
    *(
        (module, name)
        for module in (
            attention,
            convolution,
            copies,
            deferring,
            epilogue,
            linear,
            pointwise,
            postponed,
            row_norm,
            volume,
            whole_calls,
        )
        for name in vars(module)
        if name.startswith(("FEWEST_", "SMALLEST_"))
    ),
]


@pytest.fixture(autouse=True)
def _strict_engine(monkeypatch):
    """A fault in our backend must fail the test, not fall back to PyTorch."""

    def fail(error):
        raise error

    assert entry.unavailable() is None
    for module in (deferring, routing, trace):
        monkeypatch.setattr(module, "report_fault", fail)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def any_size():
    """Sends shapes to the kernels that are too small or too narrow to gain."""
    with pytest.MonkeyPatch.context() as patch:
        for module, name in LIMITS:
            patch.setattr(module, name, 1)
        yield


@pytest.fixture(scope="module", params=_native.usable_kernels(), ids=lambda kernels: kernels.name)
def each_instruction_set(request):
    extension.load()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "kernels", request.param)
        yield
