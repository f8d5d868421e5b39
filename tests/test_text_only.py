"""With no encoder: training, export and scores against the stock causal model."""

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from helpers import base_models, new_graft, prepared, scored, trainable, trained
from vlgraft.config.schema import Settings
from vlgraft.data.packs import PrefixTree
from vlgraft.data.rows import read_rows
from vlgraft.model.bundle import load_bundle, save_bundle
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle

DOCUMENT = {"text": " ".join(tiny.CORPUS)}
ROWS = [tiny.row("Is it red?", "yes", "Sure?", "no"), tiny.row("Is it red?", "teal"), DOCUMENT]
# A capped head, a scaled one, one with a bias, learned positions, and no packing.
FAMILIES = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 1.0},
    "granite": {},
    "phi": {},
    "gpt2": {"n_positions": 40},
    "lfm2": {},
}


def stock_loss(model, rows):
    total = 0
    for row in rows:
        ids = torch.tensor(row.sequences[0], device=model.device)
        logits = model(input_ids=ids[None, :-1]).logits[0]
        for each in row.answers:
            span = logits[each.start - 1 : each.end - 1]
            total += F.cross_entropy(span, ids[each.start : each.end], reduction="sum")
    return total / sum(row.num_targets for row in rows)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_gradients_export_and_score_equal_the_stock_models(tmp_path, family):
    graft = new_graft(base_models(tmp_path, family, vision=None, **FAMILIES[family]))
    dataset = prepared(tmp_path, graft, ROWS, max_length=40)
    rows = read_rows(dataset, range(len(dataset)))
    assert max(row.num_tokens for row in rows) == 41
    save_bundle(graft, tmp_path / "bundle")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "language", attn_implementation="eager")
    stock = PeftModel.from_pretrained(base, tmp_path / "bundle/adapter", is_trainable=True).eval()
    expected = stock_loss(stock, rows)
    expected.backward()

    model = graft.packed(40)
    packs = PrefixTree(rows, 0).packs(model.dense_shape())
    loss = sum(model(pack, None).rows.sum() for pack in packs) / sum(
        row.num_targets for row in rows
    )
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    for name, weight in trainable(graft).items():
        torch.testing.assert_close(
            weight.grad.cpu(), base.get_parameter(name).grad, atol=1e-5, rtol=1e-4
        )

    export_bundle(tmp_path / "bundle", tmp_path / "export", local_device())
    exported = AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", attn_implementation="eager"
    )
    assert type(exported) is type(base)
    assert stock_loss(exported, rows).item() == pytest.approx(expected.item(), abs=1e-4)

    settings = Settings(evaluate={"max_new_tokens": 4})
    scores, predictions = scored(tmp_path, dataset, settings)
    assert (scores["loss"], scores["questions"]) == (pytest.approx(expected.item(), abs=1e-4), 3)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert len(tokenizer) == len(tiny.tokenizer())
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Is it red?"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = exported.generate(**inputs, max_new_tokens=4)[0, inputs.input_ids.shape[1] :]
    assert (
        predictions[0]["prediction"] == tokenizer.decode(answer, skip_special_tokens=True).strip()
    )


def test_second_stage_goes_on_training_the_adapters_of_the_first(tmp_path):
    graft = new_graft(base_models(tmp_path, vision=None))
    first = trained(tmp_path, graft, [DOCUMENT], lr=0.01, budget="10 steps")
    save_bundle(graft, tmp_path / "bundle")
    second = trained(
        tmp_path, load_bundle(tmp_path / "bundle", local_device()), [DOCUMENT], lr=0.01
    )
    assert second[-1].loss < second[0].loss <= first[-1].loss < first[0].loss


def test_documents_have_a_loss_and_no_exact_match_and_any_reference_counts(tmp_path):
    graft = new_graft(base_models(tmp_path, vision=None))
    trained(tmp_path, graft, [tiny.row("Colour?", "teal")], lr=0.02, budget="60 steps")
    save_bundle(graft, tmp_path / "bundle")
    export_bundle(tmp_path / "bundle", tmp_path / "export", local_device())

    def scores(*rows):
        dataset = prepared(tmp_path, graft, rows)
        return scored(tmp_path, dataset, Settings())[0]

    assert scores(DOCUMENT)["exact_match"] is None
    rows = [
        {"question": "Colour?", "answers": x} for x in (["red", "red", "teal"], ["red", "blue"])
    ]
    assert scores(*rows)["exact_match"] == 0.5
