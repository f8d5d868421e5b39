"""What a stage starts from and what it trains: QLoRA, whole models, the encoder, `init_from`."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from transformers import AutoModelForImageTextToText

from helpers import base_models, new_graft, prepared, trainable, trained
from reference import RowByRow
from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.config.schema import Settings
from vlgraft.data.rows import read_rows
from vlgraft.errors import UserError
from vlgraft.model.bundle import load_bundle, save_bundle
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle
from vlgraft.train.parts import graft_for_stage

LORA = {"lora": {"rank": 4, "alpha": 8}}
WHOLE = {"parts": ["projector", "language", "encoder"]}


def test_qlora_trains_on_4_bit_layers_and_exports_onto_the_original(tmp_path):
    models = base_models(tmp_path, hidden_size=64, intermediate_size=128, head_dim=32)
    first_losses = {}
    for in_4_bits in (False, True):
        settings = Settings(model={"load_in_4bit": in_4_bits, "precision": "fp32"})
        graft = graft_for_stage("finetune", settings, models)
        results = trained(tmp_path, graft, lr=0.01, budget="12 steps", batch_size=7)
        first_losses[in_4_bits] = results[0].loss
    assert graft.language.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    assert 0 < abs(first_losses[True] / first_losses[False] - 1) < 0.05
    assert results[-1].loss < 0.7 * results[0].loss
    save_bundle(graft, tmp_path / "bundle")
    assert export_bundle(tmp_path / "bundle", tmp_path / "export", local_device()) < 1e-3


def test_qlora_gradients_are_those_of_the_dequantized_model(tmp_path):
    models = base_models(
        tmp_path, hidden_size=64, intermediate_size=128, head_dim=32, spare_tokens=4
    )
    settings = Settings(model={"load_in_4bit": True, "precision": "fp32"}, finetune=LORA)
    graft = graft_for_stage("finetune", settings, models)
    graft.projector.calibrate(torch.randn(50, 32))
    reference = RowByRow(graft)
    for name, weight in graft.language.named_parameters():
        if weight.dtype == torch.uint8:
            exact = dequantize_4bit(weight.data, weight.quant_state)
            reference.language.get_parameter(name).data = exact
    loss = reference.loss(read_rows(prepared(tmp_path, graft), range(7)))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.trainable.values()])
    (result,) = trained(tmp_path, graft, budget="1 step", batch_size=7)
    assert (result.loss, result.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


@pytest.mark.parametrize("language", ["llama", "gpt2", "phi"])
def test_whole_model_and_encoder_in_bf16_keep_small_updates_and_use_no_cache(tmp_path, language):
    settings = Settings(model={"precision": "bf16"}, finetune=WHOLE)
    graft = graft_for_stage("finetune", settings, base_models(tmp_path, language, "dinov2"))
    tables = [graft.language.get_output_embeddings(), graft.tower.encoder.layer[0].mlp.fc1]
    before = [table.weight.detach().float().clone() for table in tables]
    trained(tmp_path, graft, lr=1e-4, part_lr={"encoder": 1e-5}, budget="1 step", warmup=0, **WHOLE)
    moves = [
        (table.weight - old).abs().max().item() for table, old in zip(tables, before, strict=True)
    ]
    assert moves == pytest.approx([1e-4, 1e-5], rel=0.02)  # AdamW's first step is its rate.
    assert not (tmp_path / "features").exists()

    save_bundle(graft, tmp_path / "bundle")
    export_bundle(tmp_path / "bundle", tmp_path / "export", local_device())
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "export")
    assert {weight.dtype for weight in exported.parameters()} == {torch.bfloat16}


def test_weights_that_an_earlier_stage_changed_reach_the_next_bundle(tmp_path):
    models = base_models(tmp_path)
    first = graft_for_stage("finetune", Settings(finetune=WHOLE), models)
    trained(tmp_path, first, lr=0.01, **WHOLE)
    save_bundle(first, tmp_path / "first")
    second = graft_for_stage("finetune", Settings(), models, tmp_path / "first")
    assert all("lora_" in name or "linear_" in name for name in trainable(second))
    trained(tmp_path, second)
    save_bundle(second, tmp_path / "second")
    last = load_bundle(tmp_path / "second", local_device())
    for part, name in (
        ("language", "model.norm.weight"),
        ("tower", "embeddings.patch_embedding.weight"),
    ):
        assert torch.equal(*(getattr(each, part).get_parameter(name) for each in (first, last)))

    next((tmp_path / "second").glob("tower-*")).unlink()
    with pytest.raises(UserError, match=r"has 0 of the \d+ weights of its tower"):
        load_bundle(tmp_path / "second", local_device())


def test_bundle_that_does_not_fit_the_settings_is_refused(tmp_path):
    models = base_models(tmp_path)
    save_bundle(graft := new_graft(models), bundle := tmp_path / "bundle")
    started = graft_for_stage("finetune", Settings(finetune=LORA), models, bundle)
    torch.testing.assert_close(trainable(started), trainable(graft), rtol=0, atol=0)
    other = BaseModels(models.vision, Pretrained(models.language.source, "newer"))
    for finetune, chosen, message in [
        ({}, models, "has rank 4 and alpha 8"),
        (WHOLE, models, "has LoRA adapters"),
        (LORA, other, "another model.language"),
        (LORA, BaseModels(models.vision, models.language, 16), "model.image_size: 32"),
    ]:
        with pytest.raises(UserError, match=message):
            graft_for_stage("finetune", Settings(finetune=finetune), chosen, bundle)


def test_loading_a_bundle_never_unpickles(tmp_path, monkeypatch):
    save_bundle(new_graft(base_models(tmp_path)), bundle := tmp_path / "bundle")
    assert {x.suffix for x in bundle.rglob("*.*")} <= {".json", ".safetensors", ".md", ".jinja"}
    (bundle / "adapter/adapter_model.safetensors").rename(bundle / "adapter/adapter_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(UserError, match=r"adapter_model\.safetensors"):
        load_bundle(bundle, local_device())
