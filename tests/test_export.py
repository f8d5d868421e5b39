"""Bundles, and the stock model that is made from one."""

import itertools
import json

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

import tiny
import vlgraft
from helpers import base_models, new_graft, prepared, trained
from reference import RowByRow
from vlgraft.data.rows import read_rows
from vlgraft.errors import UserError
from vlgraft.model import export
from vlgraft.model.bundle import load_bundle, save_bundle
from vlgraft.model.device import local_device
from vlgraft.model.llava import check_exportable


def exported(folder, graft):
    save_bundle(graft, folder / "bundle")
    error = export.export_bundle(folder / "bundle", folder / "export", local_device())
    model = AutoModelForImageTextToText.from_pretrained(folder / "export")
    assert type(model).__name__ == "LlavaForConditionalGeneration"
    return model, AutoProcessor.from_pretrained(folder / "export"), error


def prompt(processor, question, image):
    content = [{"type": "image", "image": Image.open(image)}, {"type": "text", "text": question}]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


FAMILIES = [family for family in tiny.LANGUAGE_MODELS if family not in ("mamba", "rwkv", "bloom")]


@pytest.mark.parametrize(
    ("language", "vision", "layer"),
    list(zip(FAMILIES, itertools.cycle(tiny.VISION_MODELS), itertools.cycle([-2, 1, -1]))),
)
def test_export_has_the_loss_of_the_base_models_with_the_trained_parts(
    tmp_path, language, vision, layer
):
    graft = new_graft(base_models(tmp_path, language, vision, layer=layer, spare_tokens=4))
    graft.projector.calibrate(torch.randn(50, 32) * 2 + 1)
    check_exportable(graft)
    (row,) = read_rows(prepared(tmp_path, graft, [tiny.row("What?", "A red", image="a.png")]), [0])
    model, processor, _ = exported(tmp_path, graft)

    inputs = prompt(processor, "What?", tmp_path / "a.png")
    answer = torch.tensor([row.sequences[0][row.answers[0].start :]])
    loss = model(
        input_ids=torch.cat([inputs.input_ids, answer], 1),
        labels=torch.cat([torch.full_like(inputs.input_ids, -100), answer], 1),
        pixel_values=inputs.pixel_values,
    ).loss
    assert loss.item() == pytest.approx(RowByRow(graft).loss([row]).item(), abs=1e-4)


@pytest.mark.parametrize(("language", "stays_tied"), [("llama", True), ("gpt2", False)])
def test_tied_embeddings_with_a_new_token_survive_merge_and_reload(tmp_path, language, stays_tied):
    graft = new_graft(base_models(tmp_path, language, image_size=16))
    model, processor, _ = exported(tmp_path, graft)
    assert processor.image_token_id == len(tiny.tokenizer())
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == stays_tied
    token_ids = torch.arange(20)[None]
    expected = graft.language.cpu()(token_ids).logits
    torch.testing.assert_close(model(input_ids=token_ids).logits, expected, rtol=0, atol=1e-5)


def test_bf16_training_exports_bf16(tmp_path):
    graft = new_graft(base_models(tmp_path, "phi", image_size=16), "bf16")
    trained(tmp_path, graft)
    model, _, error = exported(tmp_path, graft)
    assert model.dtype == torch.bfloat16
    assert error < 0.03


def test_merging_in_bf16_keeps_updates_smaller_than_its_steps(tmp_path):
    graft = new_graft(base_models(tmp_path), "bf16")
    layer = graft.language.model.layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data /= 100
    before, update = layer.weight.detach().float().cpu(), layer.get_delta_weight("default").cpu()
    merged = exported(tmp_path, graft)[0].model.language_model.layers[0].mlp.up_proj.weight

    def share_kept(weight):
        return ((weight.float() - before) * update).sum() / update.square().sum()

    assert share_kept((before + update).bfloat16()) < 0.7
    assert 0.85 < share_kept(merged) < 1.15


def test_tokenizer_with_an_image_token_of_its_own(tmp_path):
    models, own = base_models(tmp_path, "gemma3"), {"image_token": "<|im_start|>"}
    path = tmp_path / "language/tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | own | {"extra_special_tokens": own}))
    model, processor, _ = exported(tmp_path, new_graft(models))
    assert (processor.image_token, processor.image_token_id) == (
        "<image>",
        model.config.image_token_id,
    )


def test_export_that_computes_something_else_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *_, **__: None)
    with pytest.raises(UserError, match="logits differ"):
        exported(tmp_path, new_graft(base_models(tmp_path)))
    assert not (tmp_path / "export").exists()


def test_model_that_stock_llava_cannot_run_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match="could not be exported"):
        check_exportable(new_graft(base_models(tmp_path, "rwkv"), lora=False))


@pytest.mark.parametrize("vision", ["siglip", "clip"])
def test_wide_image_has_the_same_pixels_in_training_and_inference(tmp_path, vision):
    image = Image.new("RGB", (300, 100), "white")
    image.paste("red", (0, 0, 20, 100))
    image.save(tmp_path / "wide.png")
    graft = new_graft(base_models(tmp_path, vision=vision))
    _, processor, _ = exported(tmp_path, graft)
    encoder = graft.encoder()
    pixels = encoder.normalise([encoder.resize(vlgraft.load_image(tmp_path / "wide.png"))])
    pixels = pixels[0].cpu().numpy()
    inputs = prompt(processor, "What?", tmp_path / "wide.png")
    np.testing.assert_array_equal(inputs.pixel_values[0], pixels)
    assert pixels[1, :, 0].max() < 0 < pixels[1, :, -1].min()  # The mark has no green.


@pytest.mark.parametrize("end_token", ["no template", "zero", "like its neighbour"])
def test_generation_stops_by_itself_after_overfitting_one_pair(tmp_path, end_token):
    words = tiny.tokenizer(template=None if end_token == "no template" else tiny.CHATML)
    models = base_models(tmp_path, words=words)
    weights = load_file(tmp_path / "language/model.safetensors")
    table, end_id = weights["model.embed_tokens.weight"], tiny.SPECIAL_TOKENS.index("<|im_end|>")
    table[end_id] = table[end_id - 1] if end_token == "like its neighbour" else 0
    save_file(weights, tmp_path / "language/model.safetensors")

    graft = new_graft(models)
    trained(tmp_path, graft, [tiny.row("What?", "teal", image="a.png")], lr=0.02, budget="60 steps")
    model, processor, _ = exported(tmp_path, graft)
    inputs = prompt(processor, "What?", tmp_path / "a.png")
    answer = processor.decode(model.generate(**inputs)[0, inputs.input_ids.shape[1] :])
    assert answer == ("teal</s>" if end_token == "no template" else "teal<|im_end|>")


def test_bundle_holds_only_trained_parts_and_a_standard_adapter(tmp_path):
    graft = new_graft(base_models(tmp_path, spare_tokens=4))
    save_bundle(graft, tmp_path / "bundle")
    names = [name for path in tmp_path.glob("bundle/**/*.safetensors") for name in load_file(path)]
    assert {name for name in names if ".lora_" not in name} == set(graft.projector.state_dict())
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "language")
    stock, token_ids = PeftModel.from_pretrained(base, tmp_path / "bundle/adapter"), torch.arange(9)
    expected = graft.language.cpu()(token_ids[None]).logits
    torch.testing.assert_close(stock(token_ids[None]).logits, expected)


def test_renamed_adapter_key_fails_to_load(tmp_path):
    save_bundle(new_graft(base_models(tmp_path)), tmp_path / "bundle")
    path = tmp_path / "bundle/adapter/adapter_model.safetensors"
    save_file(
        {name.replace("1.mlp.up", "1.mlp.upp"): each for name, each in load_file(path).items()},
        path,
    )
    with pytest.raises(UserError, match=r"does not fit the model: .*up_proj"):
        load_bundle(tmp_path / "bundle", local_device())


def test_bundle_from_a_later_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="newer vlgraft"):
        load_bundle(tmp_path, local_device())
