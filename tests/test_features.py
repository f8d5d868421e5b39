"""The frozen encoder and the cache of its features."""

import pytest
import torch
from transformers import AutoModel

import tiny
from helpers import base_models, new_graft, read, trained
from vlgraft.config.hardware import Hardware
from vlgraft.errors import UserError
from vlgraft.model.features import FeatureStore
from vlgraft.model.vision import Encoder, load_image_processor, load_tower
from vlgraft.model.weights import layer_stack


def encoder_of(models):
    return Encoder(
        load_tower(models, torch.float32), load_image_processor(models), models.vision_layer()
    )


def images_encoded_by_a_run(folder, models, **hardware):
    graft, counts = new_graft(models), []
    graft.tower.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    trained(folder, graft, hardware=Hardware(**hardware), budget="3 epochs")
    return sum(counts)


def test_each_distinct_image_is_encoded_once_across_epochs_and_runs(tmp_path):
    models = base_models(tmp_path)
    assert images_encoded_by_a_run(tmp_path, models) == 2
    assert images_encoded_by_a_run(tmp_path, models) == 0


def test_images_past_the_budget_are_encoded_when_needed(tmp_path):
    room_for_one = 1.5 * 16 * 32 * 4 / 1e9
    assert (
        images_encoded_by_a_run(tmp_path, base_models(tmp_path), feature_cache_gb=room_for_one) > 2
    )
    assert len(list(tmp_path.glob("features/*/*"))) == 1


def test_cache_of_another_encoder_gives_way(tmp_path):
    (tmp_path / "features/other").mkdir(parents=True)
    (tmp_path / "features/other/image").write_bytes(bytes(900))
    encoder = encoder_of(base_models(tmp_path))
    FeatureStore(encoder, tmp_path / "features", budget_gb=2000e-9)
    assert (tmp_path / "features/other").exists()
    FeatureStore(encoder, tmp_path / "features", budget_gb=1000e-9)
    assert not (tmp_path / "features/other").exists()


def test_fingerprint_follows_weights_size_layer_and_normalisation(tmp_path):
    models = base_models(tmp_path)
    fingerprints = [encoder_of(models).fingerprint()]
    assert encoder_of(base_models(tmp_path / "copy")).fingerprint() == fingerprints[0]
    fingerprints.append(encoder_of(base_models(tmp_path, image_size=16)).fingerprint())
    fingerprints.append(encoder_of(base_models(tmp_path, layer=1)).fingerprint())
    tower = load_tower(models, torch.float32)
    layer_stack(tower)[0].mlp.fc1.bias[0] += 1
    fingerprints.append(Encoder(tower, load_image_processor(models), 2).fingerprint())
    (tmp_path / "vision/preprocessor_config.json").write_text('{"image_mean": [0, 0, 0]}')
    fingerprints.append(encoder_of(models).fingerprint())
    assert len(set(fingerprints)) == 5


@pytest.mark.parametrize("family", tiny.VISION_MODELS)
def test_resized_encoder_skips_its_last_layer_and_matches_stock_interpolation(tmp_path, family):
    models = base_models(tmp_path, vision=family, image_size=48)
    tower = load_tower(models, torch.float32)
    encoder, pixels = Encoder(tower, load_image_processor(models), 2), torch.randn(2, 3, 48, 48)
    assert (len(layer_stack(tower)), encoder.num_tokens, models.num_image_tokens()) == (2, 36, 36)
    stock = AutoModel.from_pretrained(models.vision.source)
    stock = getattr(stock, "vision_model", stock)
    states = stock(pixels, interpolate_pos_encoding=True, output_hidden_states=True).hidden_states
    torch.testing.assert_close(encoder.run(pixels), states[-2][:, -36:])


def test_image_edited_after_prepare_is_refused(tmp_path):
    source = read(tmp_path, [tiny.row("Q", "A", image="a.png")])
    store = FeatureStore(encoder_of(base_models(tmp_path)), tmp_path / "features", 1)
    tiny.picture(tmp_path / "a.png", seed=9)
    with pytest.raises(UserError, match=r"a\.png changed while the pipeline ran"):
        store.fetch(source.source.images)
