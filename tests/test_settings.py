"""`params.yaml`, `--set`, and `vlgraft init`."""

import re
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from docs import settings as reference
from vlgraft.cli import app
from vlgraft.config.params import (
    default_params,
    load_settings,
    parse_settings,
    with_overrides,
)
from vlgraft.config.schema import Settings
from vlgraft.errors import UserError

ROOT = Path(__file__).parents[1]
SOURCE = "data: {finetune: {source: rows.json}}\n"


def test_exponent_without_a_point_is_a_number():
    assert parse_settings(SOURCE + "finetune: {lr: 1e-4}").finetune.lr == 0.0001


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("finetune: {bach_size: 2}", "finetune.bach_size is not a .* mean finetune.batch_size"),
        ("finetun: {lr: 2}", "finetun is not a setting. Did you mean finetune"),
        ("finetune: {rank: 2}", "Did you mean finetune.lora.rank"),
        ("pretrain: {learning_rate: 2}", "Choose from pretrain.lr, "),
        ("finetune: {lr: fast}", 'finetune.lr cannot be "fast": .*number.* default is 0.0002'),
        ("finetune: {lr: -1}", "finetune.lr cannot be -1"),
        ("finetune: {lr: .nan}", "finetune.lr cannot be NaN"),
        ("finetune: {batch_size: true}", "finetune.batch_size cannot be true"),
        ("finetune: {budget: 200}", "finetune.budget cannot be 200: .*`200 steps`"),
        ("finetune: {budget: 2 hours}", "finetune.budget .*`2 epochs`"),
        ("finetune: {budget: 0 steps}", "above 0"),
        ("finetune: {budget: 1.5 steps}", "whole number"),
        ("model: {precision: fp8}", "model.precision .*'bf16'"),
        ("model: gpt2", "model cannot be .* the keys vision, language"),
        ("hardware: {zero_stage: 2, offload: parameters}", "needs a zero_stage of at least 3"),
        ("hardware: {deepspeed: {gradient_clipping: 2}}", "set max_grad_norm instead"),
        ("hardware: {deepspeed: {zero_optimization: {stage: 2}}}", "set hardware.zero_stage"),
        ("hardware: {zero_stage: 3}\nmodel: {load_in_4bit: true}", "cannot shard"),
        (
            "finetune: {parts: [projector, language]}\nmodel: {load_in_4bit: true}",
            "train lora in its place",
        ),
        ("finetune: {checkpoint: {keep_best: true}}", "needs validation.rows"),
        ("finetune: {checkpoint: {mirror: /mnt}}", "finetune.checkpoint.mirror cannot be"),
        (
            "finetune: {init_from: 's3://key:hunter2@bucket'}",
            "^(?!.*hunter2).*cannot hold a password",
        ),
        ("finetune: {parts: [encoder]}\nmodel: {vision: null}", "encoder needs images"),
        ("finetune: {optimizer: adafactor}\nhardware: {zero_stage: 1}", "ZeRO flattens"),
        ("finetune: {optimizer: schedule_free}\nhardware: {zero_stage: 3}", "would miscount"),
        ("finetune: {optimizer: schedule_free, schedule: cosine}", "does without decay"),
        ("finetune: {optimizer: adafactor, betas: [0.9, 0.9]}", "no betas"),
        ("finetune: {sophia: {rho: 1}}", "need optimizer: sophia"),
        ("finetune: {objective: rank, rank: {portion: 2}}", "pick no row from a batch of 32"),
        ("finetune: {schedule: plateau}", "plateau needs validation.rows"),
        ("finetune: {warmup: 100}", "a number and `steps`"),
        ("finetune: {part_lr: {norms: 1}}", "names norms, which finetune.parts does not train"),
        ("finetune: {parts: [lora]}", "the projector would stay random"),
        ("model: {vision: null, pixel_shuffle: 2}", "need an encoder"),
        ("model: {from_scratch: true}\nfinetune: {parts: [projector, lora]}", "needs language"),
        ("model: {tokenizer: a/b}", "needs embeddings or language"),
        ("finetune: {prompt_loss: {noise: 1}}", "two or more model.soft_prompts"),
        ("model: {from_scratch: true, config: {attn_pdrop: 0.1}}", "own dropout is off"),
        ("finetune: {parts: [projector], lora: {dora: true}}", "lora would have no effect"),
        ("pretrain: {init_from: a}", "pretraining is skipped"),
        ("evaluate: {sets: {a: {source: b, metric: []}}}", "mean evaluate.sets.a.metrics"),
        ("evaluate: {sets: {test: {source: b}}}", "choose another name"),
        ("evaluate: {metrics: [], baseline: {model: a/b}}", "needs metrics"),
        ("evaluate: {benchmarks: {limit: 3}}", "need tasks"),
        ("hardware: {num_workers: 0}", "hardware.num_workers cannot be 0"),
        ("seed: 1\nseed: 2", "line 3 is not valid YAML: found duplicate key"),
    ],
)
def test_bad_setting_is_named_with_a_suggestion(text, message):
    with pytest.raises(UserError, match=message):
        parse_settings(SOURCE + text)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("finetune: {source: [a, {source: b, wieght: 1}]}", "mean data.finetune.source.1.weight"),
        ("finetune: {source: [a, {source: b, weight: 1}]}", "every source has a weight or none"),
        ("finetune: {source: [{weight: 1}]}", "data.finetune.source.0.source is not set"),
        ("finetune: {source: a, columns: {qestion: q}}", "columns.qestion .*'question'"),
        ("finetune: {source: a, fraction: 10}", "data.finetune.fraction cannot be 10"),
        ("test: {source: [{source: a, weight: 2}]}", "take no weights"),
    ],
)
def test_bad_source_is_named(data, message):
    with pytest.raises(UserError, match=message):
        parse_settings(f"data: {{{data}}}")


def test_entries_of_a_list_take_the_options_of_their_split_unless_they_set_them():
    text = "data: {finetune: {source: [a, {source: b, limit: null}], limit: 5}}"
    text = with_overrides(text, ["data.finetune.columns.question=q"])
    sources = parse_settings(text).data.sources("finetune")
    assert [(each.source, each.limit) for each in sources] == [("a", 5), ("b", None)]
    assert [each.columns for each in sources] == [{"question": "q"}] * 2


def test_overrides_keep_comments_and_add_missing_sections():
    text = with_overrides(
        f"seed: 1  # lucky\nfinetune:\n{SOURCE}", ["seed=2", "finetune.lora.targets=[a, b]"]
    )
    assert "# lucky" in text
    assert (parse_settings(text).seed, parse_settings(text).finetune.lora.targets) == (
        2,
        ["a", "b"],
    )


def test_new_params_file_spells_out_the_defaults():
    text = with_overrides(default_params(), ["data.finetune.source=rows.json"])
    assert parse_settings(text) == parse_settings(SOURCE)


def test_reference_is_what_the_schema_gives():
    assert reference.PAGE.read_text() == reference.page(), "run `make docs`"
    assert "| None |" not in reference.page()


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]
                assert anchor in anchors, (page.name, anchor)


def vlgraft(*arguments):
    return CliRunner().invoke(app, list(arguments))


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_init_with_no_data_copies_the_demo(here):
    assert vlgraft("init", "demo").exit_code == 0
    assert load_settings(here / "demo/params.yaml") == load_settings(ROOT / "params.yaml")
    assert (here / "demo/demo/digits.py").exists()


def test_init_with_data_has_none_of_the_shortcuts_of_the_demo(here):
    (here / "my #1: rows.json").touch()
    result = vlgraft(
        "init", "work", "--data", "my #1: rows.json", "--language", "a/b", "--set", "seed=3"
    )
    assert result.exit_code == 0
    source = {"finetune": {"source": str(here / "my #1: rows.json")}}
    expected = Settings(seed=3, model={"language": "a/b"}, data=source)
    assert load_settings(here / "work/params.yaml") == expected
    assert not (here / "work/demo").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "finetune.lrr=1"], "Did you mean finetune.lr?"),
        (["--set", "finetune.lr"], "has no value"),
        (["--data", "missing.json"], "missing.json is not a file"),
        (["--captions", "missing.json"], "need --data"),
    ],
)
def test_init_with_bad_arguments_writes_nothing(here, arguments, message):
    result = vlgraft("init", "work", *arguments)
    assert result.exit_code == 1
    assert message in result.output
    assert not list(here.iterdir())


def test_init_reads_paths_from_where_it_is_typed(here):
    (here / "work/photos").mkdir(parents=True)
    (here / "rows.json").touch()
    vlgraft("init", "work", "--data", "rows.json", "--set", "data.finetune.images=work/photos")
    source = load_settings(here / "work/params.yaml").data.finetune
    assert (source.source, source.images) == (str(here / "rows.json"), "photos")


def test_init_takes_folders_globs_and_remote_sources(here):
    (here / "shards").mkdir()
    (here / "shards/0.tar").touch()
    arguments = ["--data", "s3://bucket/rows/", "--captions", "shards/*.tar", "--test", "org/set"]
    assert vlgraft("init", "work", *arguments, "--vision", "null").exit_code == 0
    settings = load_settings(here / "work/params.yaml")
    sources = [getattr(settings.data, split).source for split in ("finetune", "pretrain", "test")]
    assert sources == ["s3://bucket/rows/", f"{here}/shards/*.tar", "org/set"]
    assert (settings.model.vision, settings.pretrain.lr) == (None, settings.finetune.lr)


def test_init_overwrites_nothing(here):
    (here / "params.yaml").write_text("mine")
    assert "would be lost" in vlgraft("init", ".").output
    assert [path.read_text() for path in here.iterdir()] == ["mine"]


def test_init_inside_a_repository_uses_it_unless_it_is_ignored(here):
    subprocess.run(["git", "init", "--quiet"], check=True)
    (here / ".gitignore").write_text("/ignored\n/notes.txt")
    assert vlgraft("init", "tracked").exit_code == vlgraft("init", "ignored").exit_code == 0
    assert [path.parent.name for path in here.glob("*/.git")] == ["ignored"]


def test_run_with_a_bad_override_leaves_the_settings_alone(here):
    (here / "params.yaml").write_text(SOURCE)
    assert "finetune.lr cannot be" in vlgraft("run", "--set", "finetune.lr=fast").output
    assert (here / "params.yaml").read_text() == SOURCE
