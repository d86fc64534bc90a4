import copy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from fulltilt.engine.modes import model_mode
from fulltilt.errors import InputError
from fulltilt.kinds.image.resnet import HUB_MODEL, resnet18
from fulltilt.tasks.pretrained import head
from fulltilt.tasks.pretrained.backbones import backbone_named, build_timm, head_of, load_backbone
from fulltilt.tasks.pretrained.fine_tuning import freeze, plan_fine_tuning
from fulltilt.tasks.pretrained.head import fit_head

# Heads that are linear, nested, doubled, behind a norm layer, or a convolution; and models of a fixed size.
FAMILIES = [
    *("resnet10t", "test_efficientnet", "mobilenetv3_small_050", "convnext_atto", "test_vit", "dla46_c"),
    *("deit_tiny_distilled_patch16_224", "levit_128s", "volo_d1_224"),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def timm():
    try:
        import timm
    except Exception as error:
        pytest.skip(f"timm does not import ({error}); install the timm extra")
    return timm


@pytest.fixture(scope="module")
def imagenet_weights():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(HUB_MODEL, "model.safetensors", local_files_only=True))
    except OSError:
        pytest.skip(f"{HUB_MODEL} is not in the local cache; run: hf download {HUB_MODEL} model.safetensors")


def colour_reader(outputs):
    """A body whose features are a picture's mean colour, which no crop of a plain picture changes."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs))


def plain(colours):
    return colours[:, :, None, None].expand(-1, -1, 4, 4).contiguous()


def fit(model, pictures, targets, loss=F.cross_entropy, seed=0):
    fit_head(model, lambda rows: pictures[rows], targets, loss, seed=seed, device=torch.device("cpu"))
    with model_mode(model, training=False), torch.no_grad():
        return model(pictures)


def test_our_own_backbone_needs_no_timm_and_the_others_say_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert backbone_named("resnet18").size == 224
    with pytest.raises(InputError, match="pip install timm"):
        backbone_named("timm:resnet50")
    with pytest.raises(InputError, match="Choose resnet18, or timm:NAME"):
        backbone_named("resnet50")


def test_a_timm_that_does_not_import_is_explained(tmp_path, monkeypatch):
    (tmp_path / "timm.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"torchvision::nms.*install the two together"):
        backbone_named("timm:resnet50")


def test_a_backbone_has_its_own_size_and_normalisation(timm):
    vit = backbone_named("timm:vit_tiny_patch16_384.augreg_in21k_ft_in1k")
    assert (vit.size, vit.mean, vit.std) == (384, (127.5,) * 3, (127.5,) * 3)
    ours, theirs = backbone_named("resnet18"), backbone_named("timm:resnet18.a1_in1k")
    assert (ours.size, *ours.mean, *ours.std) == pytest.approx((theirs.size, *theirs.mean, *theirs.std))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("resnet5O", "timm:resnet50"),
        ("resnet50.a1", r"timm:resnet50\.a1_in1k"),
        ("local-dir:folder", "list_models"),
        ("hf-hub:timm/resnet18.a1_in1k", "list_models"),
        ("", "list_models"),
    ],
)
def test_only_names_in_the_registry_are_taken(timm, monkeypatch, name, advice):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pytest.fail("the name reached timm"))
    with pytest.raises(InputError, match=f"has no model.*{advice}"):
        build_timm(f"timm:{name}", (3, 64, 64), 2)


def test_a_size_that_a_model_cannot_take_is_refused(timm):
    with pytest.raises(InputError, match=r"cannot take 3x8x8 inputs.*--size 160"):
        build_timm("timm:test_vit", (3, 8, 8), 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_family_is_filled_from_a_file_and_gets_a_head_that_fits(timm, tmp_path, family):
    name = f"timm:{family}"
    trained, model = build_timm(name, (3, 64, 64), 7), build_timm(name, (3, 64, 64), 2)
    labels = torch.arange(4) % 2
    pictures = torch.randn(4, 3, 64, 64) + 4 * labels.view(-1, 1, 1, 1) - 2
    for layer in trained.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        trained(pictures)  # without measured statistics, an untrained body's features vanish
    torch.save(trained.state_dict(), tmp_path / "weights")
    load_backbone(name, model, tmp_path / "weights")
    last_trial = []

    def loss(scores, targets):
        last_trial[:] = scores.detach()[:4]
        return F.cross_entropy(scores, targets)

    scores = fit(model, pictures, labels, loss)
    assert scores.std(0).min() > 0.05
    torch.testing.assert_close(scores, torch.stack(last_trial), atol=0.03, rtol=0)
    differing = [key for key, value in trained.state_dict().items() if not value.equal(model.state_dict()[key])]
    assert {model.get_parameter(key) for key in differing if "aux" not in key} == set(head_of(model).parameters())


def test_weights_adapt_to_another_size_and_to_grey(timm, tmp_path):
    trained, model = build_timm("timm:test_vit", (3, 160, 160), 5), build_timm("timm:test_vit", (1, 64, 96), 2)
    safetensors.torch.save_file(trained.state_dict(), tmp_path / "weights")
    load_backbone("timm:test_vit", model, tmp_path / "weights")
    torch.testing.assert_close(model.patch_embed.proj.weight, trained.patch_embed.proj.weight.sum(1, keepdim=True))
    assert model(torch.zeros(2, 1, 64, 96)).shape == (2, 2)


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


@pytest.mark.parametrize(
    "spoil",
    [lambda own: dict(list(own.items())[1:]), lambda own: own | {"more": torch.ones(1)}, lambda _: {"a": Trap()}],
)
def test_a_file_of_other_weights_is_refused_and_never_run(timm, tmp_path, monkeypatch, spoil):
    monkeypatch.chdir(tmp_path)
    model = build_timm("timm:test_resnet", (3, 32, 32), 2)
    torch.save(spoil(model.state_dict()), "other.pth")
    with pytest.raises(InputError, match=r"other\.pth cannot be read as the weights of timm:test_resnet"):
        load_backbone("timm:test_resnet", model, Path("other.pth"))
    assert not Path("sprung").exists()


def test_timms_resnet_sees_what_ours_does(timm, imagenet_weights):
    ours, theirs = resnet18((3, 96, 96), 2).eval(), build_timm("timm:resnet18", (3, 96, 96), 2).eval()
    load_backbone("resnet18", ours, imagenet_weights)
    load_backbone("timm:resnet18", theirs, imagenet_weights)
    head_of(theirs).load_state_dict(head_of(ours).state_dict())
    pictures = torch.randn(2, 3, 96, 96)
    torch.testing.assert_close(theirs(pictures), ours(pictures))


def test_fitting_changes_only_the_head_and_depends_only_on_the_seed():
    pictures, labels = torch.randn(12, 3, 8, 8), torch.arange(12) % 3
    first = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.Flatten(), nn.Linear(288, 3))
    second, body = copy.deepcopy(first), copy.deepcopy(first[:-1].state_dict())
    head_of(second).reset_parameters()
    generator = torch.get_rng_state()
    assert fit(first, pictures, labels).equal(fit(second, pictures, labels))
    assert not fit(first, pictures, labels).equal(fit(second, pictures, labels, seed=1))
    torch.testing.assert_close(first[:-1].state_dict(), body, rtol=0, atol=0)
    assert all(layer.training and not layer._forward_pre_hooks for layer in first.modules())
    assert torch.get_rng_state().equal(generator)


def test_regression_follows_a_clean_signal_and_ignores_noise():
    colours = 100 + torch.randn(60, 3) * torch.tensor([1, 5, 10])
    values = (colours - 100) @ torch.tensor([[0.3, 0], [0.1, 0.1], [0, -0.1]])
    torch.testing.assert_close(fit(colour_reader(2), plain(colours), values, F.mse_loss), values, atol=0.05, rtol=0)

    wide = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(100, 1))
    assert fit(wide, plain(torch.randn(60, 100)), torch.randn(60, 1), F.mse_loss).std() < 0.3


def test_several_labels_are_fitted_even_if_one_never_occurs():
    colours = torch.randn(80, 3)
    labels = (colours > torch.tensor([0, 0.5, 99])).float()
    scores = fit(colour_reader(3), plain(colours), labels, F.binary_cross_entropy_with_logits)
    assert scores.isfinite().all()
    assert ((scores > 0) == labels).float().mean() > 0.97


def test_class_weights_reach_the_head():
    pictures, labels = plain(torch.ones(40, 3)), (torch.arange(40) < 10).long()
    balanced = partial(F.cross_entropy, weight=torch.tensor([1.0, 3.0]))
    assert fit(colour_reader(2), pictures, labels).softmax(1)[0, 1] == pytest.approx(0.25, abs=0.01)
    assert fit(colour_reader(2), pictures, labels, balanced).softmax(1)[0, 1] == pytest.approx(0.5, abs=0.01)


def test_a_head_can_tell_a_picture_from_its_mirror_image():
    ramp = torch.linspace(-1, 1, 8).expand(1, 1, 8, 8)
    pictures, labels = torch.cat([ramp, -ramp] * 3), torch.arange(6) % 2
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    assert fit(model, pictures, labels).softmax(1)[0, 0] > 0.9


def test_a_large_set_is_sampled_without_losing_a_class(monkeypatch):
    monkeypatch.setattr(head, "_MOST_SAMPLES", 700)
    labels = torch.arange(50_000) % 2
    labels[12_345], labels[30_000] = 2, 3
    asked = []

    def inputs(rows):
        asked.extend(rows)
        return plain(F.one_hot(labels[rows], 4)[:, :3].float())

    fit_head(colour_reader(4), inputs, labels, F.cross_entropy, seed=0, device=torch.device("cpu"))
    assert len(asked) <= 702
    assert np.bincount(labels[asked]).tolist() == pytest.approx([350, 350, 1, 1], abs=0.5)


def test_weights_that_are_not_finite_are_reported():
    with pytest.raises(InputError, match="not finite"):
        fit(colour_reader(2), plain(torch.full((4, 3), torch.nan)), torch.arange(4) % 2)


def test_a_classifier_is_less_sure_but_no_less_right_where_the_body_will_train():
    labels = torch.arange(200) % 2
    pictures = plain(torch.randn(200, 3) / 5 + labels[:, None])
    finished, softened = (fit(colour_reader(2), pictures[:count], labels[:count]) for count in (199, 200))
    assert softened.argmax(1).equal(labels)
    assert softened.std() < finished.std() / 2


def test_a_model_of_a_fixed_size_keeps_it_for_tiny_pictures(timm):
    assert backbone_named("timm:swin_tiny_patch4_window7_224").smallest_size == 224
    assert backbone_named("timm:resnet50").smallest_size == 128


@pytest.mark.parametrize(("samples", "trains_body"), [(20, False), (300, True), (50_000, True)])
def test_the_body_trains_only_on_enough_photos_and_keeps_its_statistics(samples, trains_body):
    model = resnet18((3, 64, 64), 2).eval()
    freeze(model, plan := plan_fine_tuning(model, samples, (3, 224, 224)))
    with model_mode(model, training=True):
        model(torch.randn(2, 3, 64, 64)).sum().backward()
    trained = {name for name, weight in model.named_parameters() if weight.grad is not None}
    assert trained == (set(dict(model.named_parameters())) if trains_body else {"fc.weight", "fc.bias"})
    assert not any(value.any() for name, value in model.named_buffers() if name.endswith("running_mean"))
    assert 1 <= plan.epochs <= 4


def test_the_rate_follows_the_size_of_the_weights():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8, 2))
    rate = plan_fine_tuning(model, 1000, (3, 5, 5)).rate
    model.load_state_dict({name: 10 * value for name, value in model.state_dict().items()})
    assert plan_fine_tuning(model, 1000, (3, 5, 5)).rate == pytest.approx(10 * rate)
