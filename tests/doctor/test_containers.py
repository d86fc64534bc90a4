"""A container without a GPU is at fault only if one was wanted."""

import json

import pytest
from set_ups import CONTAINER, RADEON, TORCH, card, findings_of, set_up

NO_DRIVER = {"outcome": "finished", "error": "Found no NVIDIA driver", "devices": [{"device": "cpu", "is_gpu": False}]}
INTEL = {"vendor": "intel", "name": "UHD Graphics 630"}


def container(packages=None, **changes):
    return set_up(packages, **{"os": CONTAINER, "gpus": [], "driver": None} | changes)


@pytest.mark.parametrize(
    "snapshot",
    [
        container({"torch": TORCH | {"trial": NO_DRIVER}, "torchvision": {"version": "0.20.1", "trial": NO_DRIVER}}),
        container({"torch": "2.11.0+cu130", "tensorflow": "2.21.0"}),
        container({"torch": "2.16.0+cu132"}, toolkits=[{"version": "13.0", "on_path": True}]),
        container(gpus=[RADEON], env={"CUDA_VISIBLE_DEVICES": ""}),
        container(gpus=[card()], env={"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "all"}),
        container(env={"NVIDIA_VISIBLE_DEVICES": "void", "NVIDIA_DRIVER_CAPABILITIES": "compute"}),
    ],
)
def test_default_builds_get_a_warning_and_status_0(cli, tmp_path, snapshot):
    (tmp_path / "in.json").write_text(json.dumps(snapshot))
    result = cli("doctor", "--json", "--from", "in.json")
    (finding,) = json.loads(result.out)["findings"]
    assert (result.status, finding["severity"]) == (0, "warning")
    assert "whl/cpu" in finding["fix"]


@pytest.mark.parametrize(
    ("snapshot", "sign"),
    [
        (container(gpus=[card()]), "host has"),
        (container(env={"NVIDIA_VISIBLE_DEVICES": "all"}), "NVIDIA_VISIBLE_DEVICES"),
        (container(env={"CUDA_VISIBLE_DEVICES": "0"}), "CUDA_VISIBLE_DEVICES"),
        (container({"torch": "2.5.1+cu118"}), "2.5.1+cu118 is not"),
        (container({"torch": TORCH, "cupy-cuda12x": "13.3.0"}), "cupy-cuda12x 13.3.0 is not"),
        (container({"tensorflow-gpu": "2.4.0"}), "tensorflow-gpu 2.4.0 is not"),
    ],
)
def test_a_sign_that_a_gpu_was_wanted_makes_it_an_error(snapshot, sign):
    finding = findings_of(snapshot)["container-no-gpu"]
    assert finding.severity == "error"
    assert sign in finding.message


@pytest.mark.parametrize("other", [RADEON, INTEL])
def test_a_card_of_another_make_is_such_a_sign(other):
    assert findings_of(container(gpus=[other]))["no-nvidia-gpu"].severity == "error"


def test_a_broken_import_is_still_an_error():
    broken = container({"torch": TORCH | {"trial": {"outcome": "import-failed", "error": "undefined symbol"}}})
    assert findings_of(broken)["import-failed"].severity == "error"
