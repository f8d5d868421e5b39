"""Base models that must be refused, and code that must not run unasked."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Dinov2WithRegistersConfig

import tiny
from helpers import base_models, local, new_graft
from vlgraft.config.pretrained import BaseModels
from vlgraft.data.template import load_tokenizer
from vlgraft.errors import UserError
from vlgraft.model.language import load_language_model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder, marker = tiny.language_model(tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(marker)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
    )
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.OwnConfig"})
    with pytest.raises(UserError, match=r"set model\.trust_remote_code to true"):
        local(folder).config()
    assert not marker.exists()
    assert local(folder, trust_remote_code=True).config().model_type == "own"
    assert marker.exists()
    with pytest.raises(UserError, match="not part of transformers"):
        load_language_model(
            BaseModels(None, local(folder, True)), None, torch.float32, torch.device("cpu")
        )


@pytest.mark.parametrize("part", ["vision", "language"])
def test_missing_weights_are_not_made_up(tmp_path, part):
    models, path = base_models(tmp_path), tmp_path / part / "model.safetensors"
    save_file({name: each for name, each in load_file(path).items() if ".mlp." not in name}, path)
    with pytest.raises(UserError, match=r"lacks \d+ weights"):
        new_graft(models)


def test_models_in_each_others_places_are_refused(tmp_path):
    models = base_models(tmp_path)
    with pytest.raises(UserError, match="not a fixed-size vision transformer"):
        BaseModels(models.language, models.vision).num_image_tokens()
    with pytest.raises(UserError, match="vision"):
        load_tokenizer(models.vision)


def test_encoder_with_register_tokens_is_refused(tmp_path, monkeypatch):
    registers = (Dinov2WithRegistersConfig, tiny.ENCODER)
    monkeypatch.setitem(tiny.VISION_MODELS, "registers", registers)
    with pytest.raises(UserError, match=r"model\.vision: stock Llava needs one token"):
        new_graft(base_models(tmp_path, vision="registers"))


def test_image_size_must_be_whole_patches(tmp_path):
    with pytest.raises(UserError, match=r"model\.image_size cannot be 30: .* Try 32"):
        base_models(tmp_path, image_size=30).num_image_tokens()


@pytest.mark.parametrize("layer", [0, 4, -4])
def test_vision_layer_must_exist(tmp_path, layer):
    with pytest.raises(UserError, match="has layers 1 to 3"):
        base_models(tmp_path, layer=layer).vision_layer()


def test_default_image_size_is_the_one_that_the_encoder_crops_to(tmp_path):
    models = base_models(tmp_path, vision="dinov2")
    edit_json(tmp_path / "vision/preprocessor_config.json", crop_size={"height": 16, "width": 16})
    assert models.num_image_tokens() == 4
