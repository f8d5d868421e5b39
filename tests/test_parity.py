"""A packed, prefix-shared step against stock transformers run row by row."""

import functools

import pytest
import torch
import torch.nn.functional as F

from helpers import base_models, new_graft, prepared, trainable
from reference import RowByRow
from vlgraft.data.packs import PackShape
from vlgraft.data.rows import read_rows
from vlgraft.model import loss as chunked
from vlgraft.model.batches import Loader
from vlgraft.model.compare import relative_error
from vlgraft.model.features import FeatureStore
from vlgraft.model.head import Head

PACKABLE = "llama qwen2 qwen3 mistral gemma gemma2 gemma3 phi phi3 phimoe gpt2 granite".split()  # noqa: SIM905
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def one_batch(folder, graft, shape):
    dataset = prepared(folder, graft)
    store = FeatureStore(graft.encoder(), folder / "features", 0)
    (batch,) = Loader(dataset, shape, store).batches([range(len(dataset))])
    assert batch.rows == read_rows(dataset, range(len(dataset)))
    graft.projector.calibrate(torch.cat([features for _, features in batch.packs]))
    return batch


def packed_loss(model, batch):
    total = sum(model(pack, features).rows.sum() for pack, features in batch.packs)
    return total / sum(row.num_targets for row in batch.rows)


def gradients(loss, weights):
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def assert_matches_reference(graft, model, batch):
    reference = RowByRow(graft)
    loss, expected = packed_loss(model, batch), reference.loss(batch.rows)
    torch.testing.assert_close(loss, expected, rtol=0, atol=1e-5)
    expected_gradients = gradients(expected, reference.trainable)
    assert all(gradient.any() for gradient in expected_gradients.values())
    torch.testing.assert_close(
        gradients(loss, trainable(graft)), expected_gradients, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("family", PACKABLE)
def test_language_family(tmp_path, family):
    graft = new_graft(base_models(tmp_path, family, spare_tokens=4))
    model = graft.packed(256)
    batch = one_batch(tmp_path, graft, model.dense_shape())
    ((pack, _),) = batch.packs
    assert len(pack.token_ids) < 0.7 * sum(row.num_tokens for row in batch.rows)
    assert_matches_reference(graft, model, batch)


@pytest.mark.parametrize("family", ["siglip", "clip", "dinov2", "vit"])
def test_vision_family_on_short_padded_packs(tmp_path, family):
    graft = new_graft(base_models(tmp_path, vision=family, spare_tokens=4))
    batch = one_batch(tmp_path, graft, PackShape(64, padded=True))
    assert len(batch.packs) > 1
    assert_matches_reference(graft, graft.packed(256), batch)


LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 40,
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mamba", {}),
        ("lfm2", {}),  # Convolutions between its attention layers.
        ("bloom", {}),  # Its own attention code, with ALiBi.
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 40}),
    ],
)
def test_model_that_cannot_be_packed_runs_one_row_at_a_time(tmp_path, family, options):
    graft = new_graft(base_models(tmp_path, family, spare_tokens=4, **options), lora=False)
    model = graft.packed(256)
    batch = one_batch(tmp_path, graft, model.dense_shape())
    assert len(batch.packs) == len(batch.rows)
    assert_matches_reference(graft, model, batch)


@pytest.mark.parametrize("family", ["gemma2", "phi", "gpt2"])
def test_attention_in_many_runs_and_every_product_by_onednn(tmp_path, monkeypatch, family):
    """Both are for sizes that tiny models do not reach."""
    monkeypatch.setattr("vlgraft.data.runs.PAIRS_PER_CALL", 0)
    monkeypatch.setattr("vlgraft.data.runs.STRIDE", 7)
    monkeypatch.setattr("vlgraft.model.onednn.FEWEST_WEIGHTS", 0)
    graft = new_graft(base_models(tmp_path, family, spare_tokens=4))
    model = graft.packed(256)
    assert_matches_reference(graft, model, one_batch(tmp_path, graft, model.dense_shape()))


def test_spare_tokens_with_rows_of_zeros_do_not_stop_a_deep_model_from_packing(tmp_path):
    graft = new_graft(base_models(tmp_path, spare_tokens=9000, num_hidden_layers=30), lora=False)
    graft.head.weight[len(graft.tokenizer) :] = 0
    assert graft.packed(256).shares_packs


def test_changing_one_row_does_not_move_another(tmp_path):
    graft = new_graft(base_models(tmp_path))
    model = graft.packed(256)
    ((pack, features),) = one_batch(tmp_path, graft, model.dense_shape()).packs
    before = model.target_states(pack, features)
    changed = pack.target_rows == 6
    pack.token_ids[pack.target_slots[changed]] += 1
    after = model.target_states(pack, features)
    assert torch.equal(before[~changed], after[~changed])
    assert not torch.equal(before[changed], after[changed])


def test_gradient_checkpointing_recomputes_and_gives_the_same_gradients(tmp_path):
    graft = new_graft(base_models(tmp_path, "gemma2", spare_tokens=4))
    model = graft.packed(256)
    model.wrap_layers(checkpointed=True)
    batch, calls = one_batch(tmp_path, graft, model.dense_shape()), []
    model.decoder.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_matches_reference(graft, model, batch)
    assert len(calls) == 2


def test_loss_in_chunks_equals_cross_entropy(monkeypatch):
    monkeypatch.setattr(chunked, "LOGITS_PER_CHUNK", 150)
    torch.manual_seed(0)
    hidden, head = torch.randn(10, 8, requires_grad=True), torch.randn(50, 8)
    targets, weights = torch.randint(50, (10,)), torch.rand(10)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        losses = chunked.target_losses(hidden, Head(head), targets)
    assert sizes == [hidden.numel()]  # No logits are kept for the backward pass.
    expected = F.cross_entropy(hidden @ head.T, targets, reduction="none")
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(
        torch.autograd.grad(losses, hidden, weights), torch.autograd.grad(expected, hidden, weights)
    )


def test_compiled_block_sparse_losses_equal_the_reference(tmp_path):
    """The path of CUDA, as far as a CPU can run it: FlexAttention has no backward pass there."""
    graft = new_graft(base_models(tmp_path, "gemma2", spare_tokens=4))
    model = graft.packed(256)
    batch = one_batch(tmp_path, graft, PackShape(128, padded=True))
    assert len(batch.packs) > 1
    reference = RowByRow(graft)
    model.wrap_layers(compiled=True)
    with torch.no_grad():
        losses = sum(model(pack, features).rows for pack, features in batch.packs)
        expected = torch.stack([reference.summed_loss(row) for row in batch.rows])
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_traced_block_sparse_gradients_equal_the_reference(tmp_path, monkeypatch, checkpointed):
    """The graphs that CUDA would compile, backward included, run without generating kernels."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    graft = new_graft(base_models(tmp_path, "gemma2", spare_tokens=4))
    model = graft.packed(256)
    model.wrap_layers(compiled=True, checkpointed=checkpointed)
    assert_matches_reference(graft, model, one_batch(tmp_path, graft, PackShape(128, padded=True)))


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "gpt2"])
def test_compiled_bf16_step_is_as_close_to_fp32_as_stock_bf16(tmp_path, family):
    torch.compiler.reset()
    graft = new_graft(base_models(tmp_path, family, spare_tokens=4), "bf16")
    model = graft.packed(256)
    assert model.shares_packs
    batch = one_batch(tmp_path, graft, PackShape(128, padded=True))
    exact, stock = RowByRow(graft), RowByRow(graft, torch.bfloat16)
    model.wrap_layers(compiled=True)

    def flat(loss, weights):
        return torch.cat([each.flatten() for _, each in sorted(gradients(loss, weights).items())])

    with torch.no_grad():  # Row by row, as errors of opposite signs would cancel in one mean.
        truth, theirs = (
            torch.stack([x.summed_loss(y) for y in batch.rows]) for x in (exact, stock)
        )
        ours = sum(model(pack, features).rows for pack, features in batch.packs)
    assert relative_error(ours, truth) < 2 * relative_error(theirs, truth)
    expected = flat(exact.loss(batch.rows), exact.trainable)
    stock_error = relative_error(flat(stock.loss(batch.rows), stock.trainable), expected)
    error = relative_error(flat(packed_loss(model, batch), trainable(graft)), expected)
    assert error < 2 * stock_error
