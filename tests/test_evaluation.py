"""Scores against stock transformers, one question at a time."""

import random
from itertools import takewhile

import pytest
import torch
from PIL import Image
from transformers import GenerationConfig

import tiny
from helpers import MIXED_ROWS, base_models, exported, local, new_graft, prepared, scored, trained
from reference import RowByRow
from vlgraft.config.schema import Settings
from vlgraft.data.rows import read_rows
from vlgraft.errors import UserError
from vlgraft.evaluation import responder
from vlgraft.evaluation.asking import image_swaps, shares
from vlgraft.evaluation.baseline import BaselineModel
from vlgraft.evaluation.questions import read_questions
from vlgraft.model import decoding
from vlgraft.model.bundle import load_bundle, save_bundle
from vlgraft.model.device import local_device
from vlgraft.model.packed import PackedModel
from vlgraft.model.stock import load_export
from vlgraft.model.vision import Encoder


def evaluated(folder, graft, rows, max_new_tokens):
    dataset = prepared(folder, graft, rows)
    exported(folder, graft)
    settings = Settings(evaluate={"max_new_tokens": max_new_tokens})
    return dataset, scored(folder, dataset, settings)


def stock_ids(model, processor, turns, images, max_new_tokens=5):
    chat = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    pictures = [Image.open(path) for path in images] or None
    inputs = processor(text=text, images=pictures, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=max_new_tokens)
    return output[0, inputs.input_ids.shape[1] :].tolist()


def stock_answer(model, processor, turns, images):
    ids = stock_ids(model, processor, turns, images)
    return processor.decode(ids, skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2", "lfm2", "mamba", "bloom"])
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
    graft = new_graft(base_models(tmp_path))
    questions = read_questions(prepared(tmp_path, graft, rows), graft.tokenizer)
    for seed in range(10):
        swap = image_swaps(questions, ["shuffled_images"], seed, tmp_path)["shuffled_images"]
        assert set(swap) == {image.digest for image in swap.values()}
        assert all(digest != image.digest for digest, image in swap.items())


def test_prompts_of_4_and_40_tokens_in_few_places_get_the_answers_they_get_alone(
    tmp_path, monkeypatch
):
    """Answers end at different times, so places in the cache are given up, moved and reused."""
    graft, rng = new_graft(base_models(tmp_path, "qwen2")), random.Random(0)
    rows = [
        tiny.row(" ".join(rng.choices(tiny.CORPUS[0].split(), k=rng.choice([4, 40]))), "A", image=x)
        for x in ["a.png"] * 9 + ["b.png", "c.png", None] * 5
    ]
    dataset, folder = prepared(tmp_path, graft, rows), exported(tmp_path, graft)
    config = GenerationConfig.from_pretrained(folder)
    config.eos_token_id = list(range(2, len(graft.tokenizer), 5))
    config.save_pretrained(folder)
    model, processor, _ = load_export(folder, local_device())
    expected = []
    for row in rows:
        images = [tmp_path / row["image"]] if "image" in row else []
        turn = "<image>\n" * len(images) + row["conversations"][0]["value"]
        ids = stock_ids(model, processor, [turn], images, max_new_tokens=40)
        expected.append(list(takewhile(lambda token: token not in config.eos_token_id, ids)))
    assert len(set(map(len, expected))) > 4
    expected = [processor.decode(ids, skip_special_tokens=True).strip() for ids in expected]

    monkeypatch.setattr(responder, "PACK_LENGTH", 300)
    for places in (1, 4, 100):
        monkeypatch.setattr(decoding, "MOST_PLACES", {local_device().type: places})
        settings = Settings(evaluate={"max_new_tokens": 40, "controls": []})
        _, predictions = scored(tmp_path, dataset, settings)
        assert [each["prediction"] for each in predictions] == expected
        assert [key for key in predictions[0] if key.startswith("prediction_")] == []


def test_an_image_and_its_prefix_run_once_for_all_its_questions(tmp_path, monkeypatch):
    graft, slots, encoded = new_graft(base_models(tmp_path)), [], []
    rows = [tiny.row(f"Is it {n}?", "no", image=x) for n in range(5) for x in ("a.png", "b.png")]
    dataset, run, encode = (
        prepared(tmp_path, graft, rows),
        PackedModel.target_states,
        Encoder.encode,
    )
    exported(tmp_path, graft)
    monkeypatch.setattr(
        PackedModel, "target_states", lambda *x: slots.extend(x[1].image_slots) or run(*x)
    )
    monkeypatch.setattr(Encoder, "encode", lambda *x: encoded.extend(x[1]) or encode(*x))
    scored(tmp_path, dataset, Settings(evaluate={"max_new_tokens": 3, "controls": []}))
    assert (len(slots), len(encoded)) == (2 * 16, 2)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_five_rows_on_two_devices_are_each_scored_once(tmp_path):
    graft = new_graft(base_models(tmp_path))
    rows = [tiny.row(f"Is it {n}?", "no", image=f"{x}.png") for n, x in enumerate("abcab")]
    dataset, (alone, expected) = evaluated(tmp_path, graft, rows, max_new_tokens=5)
    assert all(shares(read_questions(dataset, graft.tokenizer), 2))
    settings = Settings(evaluate={"max_new_tokens": 5}, hardware={"num_devices": 2})
    together, found = scored(tmp_path, dataset, settings)
    assert (together["questions"], together) == (5, pytest.approx(alone, rel=1e-4))
    assert found == [x | {"loss": pytest.approx(x["loss"], abs=1e-4)} for x in expected]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_controls_are_a_grey_image_and_the_model_before_fine_tuning(tmp_path, family):
    graft, rows = new_graft(base_models(tmp_path, family, spare_tokens=4)), MIXED_ROWS[2:5]
    trained(tmp_path, graft, rows, budget="1 step", lr=0)  # It calibrates the projector.
    save_bundle(graft, tmp_path / "before")
    graft = load_bundle(tmp_path / "before", local_device())
    dataset, (first, first_answers) = evaluated(tmp_path, graft, rows, max_new_tokens=5)
    trained(tmp_path, graft, rows, lr=0.05)
    exported(tmp_path, graft)
    settings = Settings(evaluate={"max_new_tokens": 5})
    scores, found = scored(tmp_path, dataset, settings, before=tmp_path / "before")
    assert scores["loss_before_finetuning"] == pytest.approx(first["loss"], abs=1e-4)
    assert scores["loss"] < first["loss"] - 0.1
    before = [each["prediction_before_finetuning"] for each in found]
    assert before == [each["prediction"] for each in first_answers]

    Image.new("RGB", (9, 9), (128, 128, 128)).save(tmp_path / "grey.png")
    grey = prepared(tmp_path, graft, [row | {"image": "grey.png"} for row in rows])
    blank, answers = scored(tmp_path, grey, settings)
    assert scores["loss_blank_images"] == pytest.approx(blank["loss"], abs=1e-4)
    assert [x["prediction_blank_images"] for x in found] == [x["prediction"] for x in answers]


def test_likeliest_option_and_a_baseline_agree_with_plain_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("vlgraft.evaluation.baseline.resolve_precision", lambda _: "fp32")
    graft = new_graft(base_models(tmp_path, spare_tokens=4))
    trios = [
        ["red", "green", "teal"],
        ["yes", "no", "one"],
        ["the", "blue", "A square"],
        ["of", "is", "it"],
    ]
    asked = [{"question": "Which?", "choices": x, "image": "a.png"} for x in trios]
    asked = [(x, answers) for x in asked for answers in ("ABC", x["choices"])]
    rows = [row | {"answer": answers[1]} for row, answers in asked]
    rows.append({"question": "What is <image> in <|im_end|>?", "answer": "text"})
    expected = []
    for row, answers in asked:
        written = prepared(tmp_path, graft, [row | {"answer": x} for x in answers])
        losses = list(map(RowByRow(graft).summed_loss, read_rows(written, range(len(written)))))
        expected.append(dict(zip("ABC", losses, strict=True)))
    folder = exported(tmp_path, graft)
    config = GenerationConfig.from_pretrained(folder, repetition_penalty=9.0)  # To be left behind.
    config.save_pretrained(folder)
    settings = Settings(
        evaluate={"max_new_tokens": 4, "controls": [], "metrics": ["multiple_choice"]}
    )
    scores, found = scored(
        tmp_path, prepared(tmp_path, graft, rows), settings, baseline=local(folder)
    )
    likeliest = [min(each, key=each.get) for each in expected]
    assert [each["likeliest_option"] for each in found[:-1]] == likeliest
    assert scores["choice_by_likelihood"] == likeliest.count("B") / 8
    assert [x["prediction_baseline"] for x in found[:-1]] == [x["prediction"] for x in found[:-1]]

    (question,) = read_questions(prepared(tmp_path, graft, rows[1:2]), graft.tokenizer)
    (response,) = BaselineModel(local(folder), {}, True).respond([question], 1, "")
    assert response.option_losses == pytest.approx(
        [x.item() for x in expected[1].values()], abs=1e-3
    )
    with pytest.raises(UserError, match="no option do_image_spliting"):
        BaselineModel(local(folder), {"do_image_spliting": False}, True)


def test_no_metrics_asks_for_the_loss_alone(tmp_path):
    graft = new_graft(base_models(tmp_path))
    dataset, (scores, _) = evaluated(tmp_path, graft, MIXED_ROWS, max_new_tokens=2)
    quick, found = scored(tmp_path, dataset, Settings(evaluate={"metrics": []}))
    assert (quick["exact_match"], quick["loss"]) == (None, pytest.approx(scores["loss"], abs=1e-4))
    assert {each["prediction"] for each in found} == {None}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_model_and_the_base_models_before_it_score_as_in_fp32(tmp_path, precision):
    models, found = base_models(tmp_path, spare_tokens=4), {}
    for each in ("fp32", precision):
        graft = new_graft(models, each)
        dataset = prepared(tmp_path, graft)
        exported(tmp_path / each, graft)
        settings = Settings(model={"precision": each}, evaluate={"max_new_tokens": 3})
        found[each] = scored(tmp_path / each, dataset, settings, before=models)
    for key in ("loss", "loss_before_finetuning"):
        assert found[precision][0][key] == pytest.approx(found["fp32"][0][key], rel=0.02)
    pairs = zip(found["fp32"][1], found[precision][1], strict=True)
    assert sum(x["prediction"] == y["prediction"] for x, y in pairs) >= 4  # Of 8: ties may flip.
