"""FP8 against fp32. A CPU emulates the kernels. A GPU also compiles the layers."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters

from helpers import MIXED_ROWS, base_models, new_graft, new_training, trainable, trained
from vlgraft.config.schema import Settings
from vlgraft.errors import UserError
from vlgraft.model.compare import relative_error
from vlgraft.model.device import local_device
from vlgraft.model.fp8 import OLDEST_GPU, use_fp8

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < OLDEST_GPU,
    reason="this GPU has no FP8",
)


def test_products_and_gradients_are_within_the_rounding_of_three_bits(tmp_path):
    decoder = new_graft(base_models(tmp_path, "phi"), lora=False).language.base_model
    layer = decoder.layers[0].mlp.fc1
    layer.weight[3] *= (
        1000  # An outlier must not coarsen other rows, nor a loud token other tokens.
    )
    loudness = torch.logspace(-4, 4, 9, device=local_device())[:, None]
    inputs = (torch.randn(1, 9, 32, device=local_device()) * loudness).requires_grad_()
    upstream = torch.randn(1, 9, 64, device=local_device()) * loudness

    def run():
        outputs = layer(inputs)
        return outputs[0, 4:, 4:], torch.autograd.grad(outputs, inputs, upstream)[0][0]

    expected = run()
    use_fp8(decoder)
    for found, exact in zip(run(), expected, strict=True):
        assert all(1e-3 < relative_error(*pair) < 0.08 for pair in zip(found, exact, strict=True))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_training_differs_a_little_and_leaves_the_base_weights_as_they_were(tmp_path, precision):
    models, losses = base_models(tmp_path), {}
    for fp8 in (False, True):
        graft = new_graft(models, precision)
        before = {x: each.clone() for x, each in graft.language.state_dict().items()}
        steps = trained(tmp_path, graft, fp8=fp8, lr=0.01, batch_size=7, budget="8 steps")
        losses[fp8] = [each.loss for each in steps]
        after = graft.language.state_dict()
        assert {x for x in after if not after[x].equal(before[x])} <= trainable(graft).keys()
    assert losses[False] != losses[True] == pytest.approx(losses[False], rel=0.03)


def test_all_layers_share_one_traced_graph(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    graphs = []
    for num_layers in (1, 3):
        torch.compiler.reset()
        counters.clear()
        graft = new_graft(base_models(tmp_path, num_hidden_layers=num_layers))
        training = new_training(tmp_path, graft, MIXED_ROWS[:1], fp8=True, budget="1 step")
        with training.started():
            if not (model := training.learner.engine.module).compiled:
                model.wrap_layers(compiled=True)
            list(training.train(training.steps, [(1, 1)]))
        graphs.append(counters["stats"]["unique_graphs"])
    assert 0 < graphs[0] == graphs[1]
    assert not counters["graph_break"]


def test_fp8_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"finetune\.fp8 is for frozen layers"):
        Settings(finetune={"fp8": True, "parts": ["projector", "language"]})
    with pytest.raises(UserError, match="no frozen linear layer"):
        trained(tmp_path, new_graft(base_models(tmp_path, "gpt2")), fp8=True)
