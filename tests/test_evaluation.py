"""Scores against stock transformers, one question at a time."""

import pytest
from PIL import Image

import tiny
from helpers import MIXED_ROWS, base_models, new_graft, prepared
from reference import RowByRow
from vlgraft.config.schema import Settings
from vlgraft.data.rows import read_rows
from vlgraft.evaluation.metrics import exact_match
from vlgraft.evaluation.scoring import evaluate_export, swapped_images
from vlgraft.model.bundle import save_bundle
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle
from vlgraft.model.stock import load_export


def evaluated(folder, graft, rows, max_new_tokens):
    dataset = prepared(folder, graft, rows)
    save_bundle(graft, folder / "bundle")
    export_bundle(folder / "bundle", folder / "export", local_device())
    settings = Settings(evaluate={"max_new_tokens": max_new_tokens})
    return dataset, evaluate_export(folder / "export", dataset, settings, folder / "features")


def stock_answer(model, processor, turns, images):
    chat = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    pictures = [Image.open(path) for path in images] or None
    inputs = processor(text=text, images=pictures, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=5)[0, inputs.input_ids.shape[1] :]
    return processor.decode(output, skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "lfm2", "mamba", "bloom"])
def test_loss_and_batched_answers_equal_those_of_single_rows(tmp_path, family):
    graft = new_graft(base_models(tmp_path, family, spare_tokens=4), lora=family != "mamba")
    dataset, (scores, predictions) = evaluated(tmp_path, graft, MIXED_ROWS, max_new_tokens=5)
    expected = RowByRow(graft).loss(read_rows(dataset, range(len(dataset))))
    assert scores["loss"] == pytest.approx(expected.item(), abs=1e-4)

    model, processor, _ = load_export(tmp_path / "export", local_device())
    dialogues = [[turn["value"] for turn in row["conversations"]] for row in MIXED_ROWS]
    asked = [(texts[:end], texts[end]) for texts in dialogues for end in range(1, len(texts), 2)]
    other = {
        str(tmp_path / "a.png"): tmp_path / "b.png",
        str(tmp_path / "b.png"): tmp_path / "a.png",
    }
    for (turns, reference), found in zip(asked, predictions, strict=True):
        assert found["reference"] == reference
        assert found["prediction"] == stock_answer(model, processor, turns, found["images"])
        swapped = stock_answer(model, processor, turns, map(other.get, found["images"]))
        assert found["prediction_shuffled_images"] == swapped
    assert any(each["prediction"] != each["prediction_shuffled_images"] for each in predictions)


def test_answers_stop_at_the_end_of_learned_positions(tmp_path):
    graft = new_graft(base_models(tmp_path, "gpt2", n_positions=64))
    rows = [tiny.row("Q", "A", image="a.png"), tiny.row("red " * 50, "A")]
    _, (scores, predictions) = evaluated(tmp_path, graft, rows, max_new_tokens=500)
    assert len(predictions[0]["prediction"]) > len(predictions[1]["prediction"])
    assert scores["exact_match_shuffled_images"] is None  # One image has nothing to swap with.


def test_no_image_is_shuffled_onto_itself(tmp_path):
    rows = [tiny.row("Q", "A", image=f"{name}.png") for name in "abca"]
    rows = read_rows(prepared(tmp_path, new_graft(base_models(tmp_path)), rows), range(4))
    for seed in range(10):
        swap = swapped_images(rows, seed)
        assert set(swap) == {image.digest for image in swap.values()}
        assert all(digest != image.digest for digest, image in swap.items())


def test_exact_match_forgives_only_case_and_surrounding_space():
    assert (
        exact_match([" Teal\n", "teal blue", "", "3.0"], [["teal"], ["teal"], ["A"], ["3"]]) == 0.25
    )
