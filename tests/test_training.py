"""The loop, on the real DeepSpeed engine."""

import math

import pytest
import torch

import tiny
from helpers import MIXED_ROWS, base_models, new_graft, new_training, prepared, trainable, trained
from reference import RowByRow
from vlgraft.config.hardware import Hardware
from vlgraft.config.training import Lora, TrainSettings
from vlgraft.data.packs import PackShape
from vlgraft.data.rows import read_rows
from vlgraft.data.steps import plan_dataset
from vlgraft.errors import UserError
from vlgraft.model.batches import Loader
from vlgraft.model.bundle import load_bundle, save_bundle
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle
from vlgraft.model.features import FeatureStore
from vlgraft.model.lora import add_adapter
from vlgraft.train.engine import engine_config, start_engine
from vlgraft.train.learner import Learner
from vlgraft.train.loop import train
from vlgraft.train.sizing import tokens_that_fit


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return base_models(tmp_path_factory.mktemp("models"), spare_tokens=4)


def snapshot(weights):
    return {name: weight.detach().clone() for name, weight in weights.items()}


@pytest.mark.parametrize("num_packs", [1, 2])
def test_short_and_long_answer_give_plain_sgd_update_in_any_packing(tmp_path, models, num_packs):
    graft = new_graft(models)
    rows = [tiny.row("Is it red?", "no", image="a.png"), tiny.row("What?", " ".join(["red"] * 40))]
    dataset, reference, model = prepared(tmp_path, graft, rows), RowByRow(graft), graft.packed(256)
    store = FeatureStore(graft.encoder(), tmp_path / "features", 0)
    (batch,) = Loader(dataset, PackShape(1000 if num_packs == 1 else 1), store).batches([[0, 1]])
    assert len(batch.packs) == num_packs
    optimizer = torch.optim.SGD([{"params": trainable(graft).values(), "peak_lr": 1}])
    engine = start_engine(model, optimizer, engine_config(None, Hardware(), stage=0))
    (result,) = train(Learner(engine), [batch], [(1, 0.5)])

    loss = reference.loss(batch.rows)
    loss.backward()
    expected = {name: weight - 0.5 * weight.grad for name, weight in reference.trainable.items()}
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in reference.trainable.values()])
    torch.testing.assert_close(trainable(graft), expected, rtol=0, atol=1e-6)
    assert (result.loss, result.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


@pytest.mark.parametrize("max_grad_norm", [None, 0.05])
def test_whole_run_matches_plain_pytorch(tmp_path, models, max_grad_norm):
    graft = new_graft(models)
    graft.projector.calibrate(torch.randn(50, 32))
    reference, dataset = RowByRow(graft), prepared(tmp_path, graft)
    options = {"lr": 0.01, "batch_size": 4, "budget": "6 steps", "max_grad_norm": max_grad_norm}
    results = trained(tmp_path, graft, **options)

    weights = list(reference.trainable.values())
    optimizer, losses = torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0), []
    for step, result in zip(
        plan_dataset(dataset, TrainSettings(**options), 0), results, strict=True
    ):
        optimizer.param_groups[0]["lr"] = result.lr
        loss = reference.loss(read_rows(dataset, step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, max_grad_norm or math.inf)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [result.loss for result in results] == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize(
    ("hardware", "calls_per_step"),
    [(Hardware(pack_length=1), range(3, 5)), (Hardware(gradient_checkpointing=True), [2])],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="counts the calls of uncompiled layers")
def test_hardware_changes_the_work_and_not_the_result(tmp_path, models, hardware, calls_per_step):
    plain = trained(tmp_path, new_graft(models))
    graft, calls = new_graft(models), []
    graft.language.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    results = trained(tmp_path, graft, hardware=hardware)
    assert [each.loss for each in results] == pytest.approx([each.loss for each in plain], abs=1e-4)
    assert (len(calls) - 2) // len(results) in calls_per_step  # The packing check makes two.


def test_lora_dropout_follows_the_seed_and_is_off_in_validation(tmp_path, models):
    rows = [*MIXED_ROWS[3:5], MIXED_ROWS[6], tiny.row("Q", "A", image="c.png")]

    def losses(dropout, seed=0):
        graft = new_graft(models, dropout=dropout)
        options = {"lr": 0, "batch_size": 9, "validation": {"rows": 1}}
        training = new_training(tmp_path, graft, rows, seed=seed, **options)
        return [(x.loss, training.progress.validations[x.step].loss) for x in training.run()]

    plain, dropped = losses(0), losses(0.5)
    assert dropped == losses(0.5)
    assert len({loss for loss, _ in dropped}) == 3
    assert [each for _, each in dropped] == pytest.approx([each for _, each in plain])


def test_fp16_repeats_a_step_that_overflows_and_so_follows_fp32(tmp_path, models, monkeypatch):
    monkeypatch.setattr("vlgraft.train.scaler.FIRST_SCALE", 2.0**24)
    options = {"lr": 0.01, "max_grad_norm": 0.05}
    exact = trained(tmp_path, new_graft(models), **options)
    training = new_training(tmp_path, new_graft(models, "fp16"), **options)
    for ours, theirs in zip(training.run(), exact, strict=True):
        assert (ours.loss, ours.grad_norm) == pytest.approx((theirs.loss, theirs.grad_norm), 0.02)
    training.save(tmp_path / "bundle")
    assert 1 < training.progress.loss_scale < 2**24
    assert export_bundle(tmp_path / "bundle", tmp_path / "export", local_device()) < 0.01


def test_fp16_that_overflows_at_every_scale_fails_and_says_so(tmp_path, models):
    graft = new_graft(models, "fp16")
    graft.language.model.norm.weight.data.fill_(6e4)
    with pytest.raises(UserError, match=r"overflowed at step 1.* bf16"):
        trained(tmp_path, graft)


def test_raw_deepspeed_keys_are_merged_and_checked(tmp_path, models):
    raw = {"zero_optimization": {"reduce_bucket_size": 64}}
    training = new_training(
        tmp_path, new_graft(models), hardware=Hardware(zero_stage=2, deepspeed=raw)
    )
    next(training.run())
    assert (
        training.learner.engine.zero_reduce_bucket_size(),
        training.learner.engine.zero_optimization_stage(),
    ) == (64, 2)
    with pytest.raises(UserError, match="DeepSpeed refuses bucket"):
        trained(
            tmp_path,
            new_graft(models),
            hardware=Hardware(deepspeed={"zero_optimization": {"bucket": 1}}),
        )


def test_step_with_only_text_trains_the_projector_stage_without_harm(tmp_path, models):
    results = trained(tmp_path, new_graft(models, lora=False), batch_size=1, budget="1 epoch")
    assert [result.grad_norm == 0 for result in results].count(True) == 1
    assert sum(result.rows for result in results) == len(MIXED_ROWS)


def test_lora_settings_shape_the_adapter_and_leave_the_tower_alone(models):
    graft = new_graft(models, lora=False)
    add_adapter(graft.language, Lora(rank=3, alpha=12, targets=["q_proj"]), seed=0)
    assert any("q_proj" in name for name, _ in graft.tower.named_modules())
    assert not any(weight.requires_grad for weight in graft.tower.parameters())
    adapted = [name for name in trainable(graft) if "lora_A" in name]
    assert [name.split(".")[-4] for name in adapted] == ["q_proj", "q_proj"]
    layer = graft.language.model.layers[0].self_attn.q_proj
    assert (layer.lora_A["default"].out_features, layer.scaling["default"]) == (3, 4)


@pytest.mark.parametrize("target", ["q_prj", "lm_head", "embed_tokens"])
def test_lora_target_outside_the_layers_is_refused(models, target):
    with pytest.raises(UserError, match=f"no {target}. Choose from .*q_proj"):
        add_adapter(new_graft(models, lora=False).language, Lora(targets=["v_proj", target]), 0)


def test_second_stage_starts_from_the_projector_of_the_first(tmp_path, models):
    first = new_graft(models, lora=False)
    untrained = snapshot(trainable(first))
    trained(tmp_path, first)
    assert not any(torch.equal(untrained[name], each) for name, each in trainable(first).items())
    save_bundle(first, tmp_path / "bundle")

    second = load_bundle(tmp_path / "bundle", local_device())
    second.adapter = add_adapter(second.language, Lora(), seed=0)
    expected = first.projector.state_dict()
    torch.testing.assert_close(second.projector.state_dict(), expected, rtol=0, atol=0)
    trained(tmp_path, second, rows=[tiny.row("Q", "A", image="c.png")], lr=0)
    torch.testing.assert_close(second.projector.state_dict(), expected, rtol=0, atol=0)


def test_bf16_keeps_small_updates_and_rotary_frequencies(tmp_path, models):
    graft = new_graft(models, "bf16")
    before = snapshot(trainable(graft))
    trained(tmp_path, graft, lr=1e-5)
    assert graft.language.dtype == graft.tower.dtype == torch.bfloat16
    assert graft.language.model.rotary_emb.inv_freq.dtype == torch.float32
    for name, weight in trainable(graft).items():
        assert (weight != before[name]).float().mean() > 0.9, name


def test_running_out_of_memory_says_what_to_change(tmp_path, models, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("vlgraft.model.packed.target_losses", exhausted)
    with pytest.raises(UserError, match=r"Set hardware\.pack_length lower"):
        trained(tmp_path, new_graft(models))


def test_memory_estimate_covers_what_a_step_keeps(tmp_path):
    graft = new_graft(base_models(tmp_path, intermediate_size=256, num_hidden_layers=8))
    model = graft.packed(256)
    plain, checkpointed = (tokens_that_fit(model, each, 10**8) for each in (False, True))
    wide_activations = 8 * 3 * 256 * 4  # Bytes for a token: three for each layer's MLP.
    assert 0.25 < plain * wide_activations / 10**8 < 0.55
    assert checkpointed > 3 * plain


def test_overflow_fails_the_stage_and_says_so(tmp_path, models):
    graft = new_graft(models)
    graft.language.model.norm.weight.data.fill_(3e38)
    with pytest.raises(UserError, match="overflowed at step 1"):
        trained(tmp_path, graft)
