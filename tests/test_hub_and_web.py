"""Hub datasets, through the Hub's own clients, and images behind URLs."""

import gzip
import json
import os
import subprocess
import sys

import flask
import pytest

import tiny
from helpers import Read, three_pictures
from servers import hub, serving
from vlgraft.config.schema import Settings
from vlgraft.errors import UserError

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/shard-*.json.gz}
  - {split: validation, path: en/held.json.gz}
- config_name: de
  data_files:
  - {split: train, path: de/*.json.gz}
---
"""
# The Hub's clients read their address on import, so they need a process of their own.
READER = """
import json, sys
from pathlib import Path
from vlgraft.config.schema import Settings
from vlgraft.config.data import SourceSettings
from vlgraft.data import scan
from vlgraft.data.reading import SourceReader
from vlgraft.errors import UserError

scan.LEAST_STREAMED_BYTES = 0
for line in sys.stdin:
    stage, options = json.loads(line)
    try:
        source = SourceReader(Settings(), Path("cache")).read(stage, SourceSettings(**options))
        loaded = [x for each in source.selections(source.catalog.in_sample) for x in source.load(each)]
        found = [getattr(x, "text", None) or getattr(x, "reason", None) or x.turns[1].text for x, _ in loaded]
    except UserError as error:
        found = str(error)
    print(json.dumps(found), flush=True)
"""  # noqa: E501


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    corpus, photos = folder / "served/org/corpus", folder / "served/org/photos"
    for name in [*(f"en/shard-{i:02}" for i in range(30)), "en/held", "de/only"]:
        lines = "".join(json.dumps({"text": f"{name} {j}"}) + "\n" for j in range(5))
        (corpus / name).parent.mkdir(parents=True, exist_ok=True)
        (corpus / f"{name}.json.gz").write_bytes(gzip.compress(lines.encode()))
    (corpus / "README.md").write_text(CARD)
    three_pictures(photos / "train")
    local = tiny.picture(folder / "private.png", 0)
    (photos / "train/metadata.csv").write_text(f"file_name,text\na.png,Red\n{local},Private\n")

    with serving(hub(folder / "served")) as (address, fetched):
        own = {"HF_ENDPOINT": address, "HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", READER]
        with subprocess.Popen(command, cwd=folder, env=os.environ | own, **pipes) as reader:

            def read(source, stage="finetune", **options):
                fetched.clear()
                print(
                    json.dumps([stage, {"source": source, **options}]),
                    file=reader.stdin,
                    flush=True,
                )
                return json.loads(reader.stdout.readline())

            read.folder = folder / "served"
            read.data_files = lambda: {path for path in fetched if path.endswith(".json.gz")}
            yield read


def test_limit_streams_a_few_files_of_a_subset(remote):
    texts = remote("org/corpus", subset="en", limit=3)
    assert len(texts) == 3
    assert all(text.startswith("en/shard") for text in texts)
    assert 0 < len(remote.data_files()) <= 8
    assert remote("org/corpus", subset="en", limit=3) == texts
    assert not remote.data_files()


def test_splits_files_and_a_new_commit(remote):
    held = [f"en/held {j}" for j in range(5)]
    assert remote("org/corpus", "test", subset="en") == held
    assert remote("org/corpus", subset="en", split="validation") == held
    assert remote("hf://datasets/org/corpus/en/held.json.gz") == held
    assert len(remote("hf://datasets/org/corpus/en/shard-0*")) == 50
    assert len(remote("hf://datasets/org/corpus/de")) == len(remote("org/corpus", subset="de")) == 5
    (remote.folder / "org/corpus/de/only.json.gz").write_bytes(gzip.compress(b'{"text": "neu"}'))
    assert remote("org/corpus", subset="de") == ["neu"]


def test_image_folder_on_the_hub_cannot_name_a_local_file(remote):
    red, private = remote("org/photos")
    assert red == "Red"
    assert private.startswith("hf://datasets/org/photos@")
    assert private.endswith("private.png cannot be read: No such file or directory")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("org/corpus", {}, "needs a `subset`: one of en, de."),
        ("org/corpus", {"subset": "fr"}, "has no subset fr. It has en, de."),
        ("org/corpus", {"subset": "en", "split": "dev"}, "Set `split` to train or validation."),
        ("org/nothing", {}, "nor a dataset that the Hub will serve"),
        ("hf://datasets/org/corpus/x.json", {}, "There is nothing at"),
    ],
)
def test_dataset_that_cannot_be_read_gets_one_sentence(remote, source, options, message):
    assert message in remote(source, **options)


def test_urls_are_fetched_only_when_allowed_and_only_once(tmp_path):
    three_pictures(tmp_path / "site")
    app = flask.Flask("site", static_folder=tmp_path / "site", static_url_path="")
    with serving(app) as (address, fetched):
        rows = [
            {"url": f"{address}/{name}?token=secret", "caption": "A"} for name in ("a.png", "x.png")
        ]
        path = tiny.jsonl(tmp_path / "rows.jsonl", rows)
        with pytest.raises(UserError, match=r"a\.png\. Set data\.fetch_urls to true"):
            Read(path, tmp_path / "cache")
        assert not fetched
        for _ in range(2):
            source = Read(path, tmp_path / "cache", settings=Settings(data={"fetch_urls": True}))
        assert fetched.count("/a.png") == 1
    assert len(source.records) == 1
    assert source.rejections[0].reason == f"{address}/x.png cannot be read: the server answers 404"
