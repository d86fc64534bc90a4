import json
import tarfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fulltilt.errors import InputError
from fulltilt.kinds.image.resnet import HUB_MODEL, load_pretrained, resnet18


@pytest.fixture(scope="module")
def imagenet_weights():
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(HUB_MODEL, "model.safetensors", local_files_only=True)
    except OSError:
        pytest.skip(f"{HUB_MODEL} is not in the local cache; run: hf download {HUB_MODEL} model.safetensors")


def test_the_real_weights_learn_photos_from_a_handful(cli, shared_data, imagenet_weights):
    with tarfile.open(shared_data / "cifar10-small.tar.gz") as archive:
        few = (m for m in archive if m.isfile() and Path(m.name).parent.name in ("ship", "frog", "horse"))
        archive.extractall(members=[m for m in few if int(Path(m.name).stem) < 16], filter="data")
    result = cli("train", "cifar10-small", "--weights", imagenet_weights, "--steps", 24, "--out", "run")
    assert result.status == 0, result.err
    assert json.loads(cli("evaluate", "run", "cifar10-small", "--json").out)["accuracy"] > 0.75


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_a_local_file_fills_all_but_the_last_layer_and_adapts_to_grey(tmp_path, save):
    colour, grey = resnet18((3, 64, 64), 1000).eval(), resnet18((1, 64, 64), 4).eval()
    save(colour.state_dict(), tmp_path / "weights")
    load_pretrained(grey, tmp_path / "weights")
    picture = torch.randn(2, 1, 64, 64)
    torch.testing.assert_close(grey[:-1](picture), colour[:-1](picture.expand(-1, 3, -1, -1)))


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


@pytest.mark.parametrize("content", [{"conv1.weight": torch.zeros(3)}, [1, 2], {"conv1.weight": Trap()}])
def test_other_files_are_refused_and_never_run(tmp_path, monkeypatch, content):
    monkeypatch.chdir(tmp_path)
    torch.save(content, "other.pth")
    with pytest.raises(InputError, match=r"other\.pth cannot be read as ResNet-18"):
        load_pretrained(resnet18((3, 64, 64), 2), Path("other.pth"))
    assert not Path("sprung").exists()


def test_pretrained_is_refused_with_another_model(cli, stripes):
    cli("train", stripes, "--pretrained", "--model", "mlp").assert_refused("--pretrained", "--model")
