import pickle

import pytest
import torch
import torch.nn.functional as F

from fulltilt.kinds.table.ensemble import TableEnsemble


@pytest.fixture(autouse=True)
def _seed():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def trained(inputs, targets, steps, *, calibrate=True):
    model = TableEnsemble(inputs.shape[1:], 1)
    if calibrate:
        model.start_from(inputs)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        scores = model(inputs)
        F.mse_loss(scores, targets[:, None, None].expand_as(scores)).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("shape", [(1,), (13,), (256,), (257,), (2, 5)])
def test_the_answer_is_the_mean_of_members_that_differ(shape):
    model, inputs = TableEnsemble(shape, 3), torch.randn(7, *shape)
    model.start_from(inputs)
    members = model(inputs)
    assert members.shape[:2] == (7, 3)
    assert members.std(2).min() > 0
    torch.testing.assert_close(model.eval()(inputs), members.mean(2))
    torch.testing.assert_close(model(inputs[:1]), members[:1].mean(2))


def test_bins_let_it_learn_thresholds_in_a_skewed_feature():
    levels = torch.linspace(0, 1, 128)
    inputs, targets = (10 * levels).exp()[:, None], (4 * levels).floor() % 2
    inputs = (inputs - inputs.mean()) / inputs.std()
    with_bins, without = (
        F.mse_loss(trained(inputs, targets, 80, calibrate=calibrate)(inputs)[:, 0], targets)
        for calibrate in (True, False)
    )
    assert with_bins < 0.05 < without


@pytest.mark.parametrize("rows", [1, 2, 100])
def test_constant_and_rare_columns_give_finite_scores(rows):
    inputs = torch.zeros(rows, 3)
    inputs[0, 1], inputs[0, 2] = 1, 1e-40
    model = trained(inputs, torch.ones(rows), 2)
    assert model(torch.tensor([[20.0, -20, 20], [0, 0, 0]])).isfinite().all()


def test_a_fresh_model_or_a_pickle_gives_the_same_scores():
    inputs = torch.randn(50, 4)
    model, fresh = trained(inputs, inputs[:, 0].sign(), 3), TableEnsemble((4,), 1).eval()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(inputs), model(inputs))
    assert torch.equal(pickle.loads(pickle.dumps(model))(inputs), model(inputs))


@pytest.mark.parametrize(("features", "most_weights"), [(256, 1_200_000), (100_000, 27_000_000)])
def test_wide_tables_need_few_weights(features, most_weights):
    with torch.device("meta"):
        model = TableEnsemble((features,), 2)
    assert sum(parameter.numel() for parameter in model.parameters()) < most_weights


@pytest.mark.filterwarnings("ignore")
def test_it_exports_to_onnx_for_any_batch_size():
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    inputs = torch.randn(9, 4)
    model = trained(inputs, inputs[:, 0].sign(), 3)
    program = torch.onnx.export(model, (inputs[:2],), dynamic_shapes=({0: "batch"},), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for batch in (inputs[:1], inputs):
        (scores,) = session.run(None, {"inputs": batch.numpy()})
        torch.testing.assert_close(torch.from_numpy(scores), model(batch), atol=1e-5, rtol=1e-4)
