"""The training benchmark on tiny models: both sides do the same work, and the report is whole."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks import commands, fixtures, peers
from benchmarks.cases import Case
from helpers import local, prepared
from vlgraft.config.pretrained import BaseModels
from vlgraft.data.rows import read_rows
from vlgraft.model.graft import Graft


@pytest.mark.parametrize("work", ["projector", "lora", "text-lora"])
def test_peer_has_the_same_tokens_targets_and_trained_weights(tmp_path, work):
    case = Case("tiny", work, 0 if work == "text-lora" else 1)
    fixtures.write_models(tmp_path, fixtures.SIZES["tiny"])
    file = fixtures.write_rows(tmp_path / "made.jsonl", case.work.rows, 6, case.rows_per_image)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    vision = local(tmp_path / "vision") if case.work.has_images else None
    graft = Graft.from_base_models(BaseModels(vision, local(tmp_path / "language")), "fp32", "cpu")
    ours = read_rows(prepared(tmp_path, graft, rows, 2048), range(6))

    model, processor = peers.build_model(tmp_path, case)
    model.float()
    whole, cut = (
        peers.collate(processor, list(map(peers.chat_row, rows)), x, 1) for x in (True, False)
    )
    for row, labels in zip(ours, whole["labels"], strict=True):
        (places,) = (labels >= 0).nonzero(as_tuple=True)
        assert labels[places].tolist() == row.sequences[0][row.answers[0].start :]
        assert places[-1] + 1 == row.num_tokens
    torch.testing.assert_close(model(**cut).loss, model(**whole).loss)
    names = " ".join(name for name, each in model.named_parameters() if each.requires_grad)
    assert {x for x in ("projector", "lora", "vision_tower") if x in names} == set(case.work.parts)


def test_report_lists_the_case_with_both_rates(tmp_path):
    root = str(Path(__file__).parents[1])
    commands.run(
        "python", "-m", "benchmarks.training", "tiny/lora/5", cwd=tmp_path, PYTHONPATH=root
    )
    (case,) = json.loads((tmp_path / "reports/benchmark.json").read_text())
    assert (case["case"], case["rows_per_image"]) == ("tiny/lora/5", 5)
    assert case["ratio"] == pytest.approx(case["ours"] / case["peer"], abs=0.01)
    assert case["peer_details"]["failed"] == {}
    assert {name.split("+")[0].split()[0] for name in case["peer_details"]["tried"]} == {
        "trainer",
        "trl",
    }
