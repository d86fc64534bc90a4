import pytest
import torch

from fulltilt import _native
from fulltilt.engine import entry, extension
from fulltilt.engine.lazy import pacing
from fulltilt.engine.lazy.readers import losses, matrices
from fulltilt.engine.ops import attention, choosing, convolution, linear, matmul

LIMITS = [
    (module, name)
    for module in (attention, convolution, linear, losses, matrices)
    for name in vars(module)
    if name.startswith(("FEWEST_", "NARROWEST_"))
]


@pytest.fixture(autouse=True)
def _engine(request, monkeypatch):
    """Unless a test is about that, the engine never steps aside: PyTorch would pass in its place."""
    assert entry.unavailable() is None
    if not request.node.get_closest_marker("paced"):
        monkeypatch.setattr(pacing.Account, "weigh", lambda *_: None)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def any_size():
    """Sends shapes to the layers' kernels that are too small or too narrow for them to gain."""
    with pytest.MonkeyPatch.context() as patch:
        for module, name in LIMITS:
            patch.setattr(module, name, 1)
        yield


@pytest.fixture(scope="module")
def any_size_is_timed():
    """Lets the timings choose for products that are too small to wait for them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choosing, "FEWEST_TO_TIME", 1)
        patch.setattr(choosing, "NARROWEST_ROUNDED", 1)
        patch.setattr(matmul, "FEWEST_FOR_PYTORCH", 1)
        yield


@pytest.fixture(scope="module", params=_native.usable_kernels(), ids=lambda kernels: kernels.name)
def each_instruction_set(request):
    extension.load()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "kernels", request.param)
        yield
