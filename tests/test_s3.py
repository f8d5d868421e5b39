"""Sources, images and DVC's cache on a real S3 server."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import boto3
import numpy as np
import pytest

import tiny
from helpers import Read, three_pictures
from servers import s3_server
from vlgraft.data import scan
from vlgraft.data.storage.s3 import S3
from vlgraft.errors import UserError
from workspaces import Workspace


@pytest.fixture(scope="module")
def client():
    with s3_server() as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", address)
        client = boto3.client("s3", region_name="us-east-1")
        client.create_bucket(Bucket="data")
        yield client


@pytest.fixture
def put(client):
    def put(objects):
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(
                    lambda key: client.put_object(Bucket="data", Key=key, Body=objects[key]),
                    objects,
                )
            )

    return put


@pytest.fixture
def opened(monkeypatch):
    names, original = [], S3.open
    monkeypatch.setattr(
        S3, "open", lambda self, file: names.append(file.location) or original(self, file)
    )
    return names


def line(question, **more):
    return json.dumps(tiny.row(question, "A", **more)) + "\n"


def test_prefix_of_over_a_thousand_objects_is_read_whole_and_then_only_what_changes(
    tmp_path, put, opened
):
    put({f"many/{number:04}.jsonl": line(str(number)) for number in range(1010)})
    put({"many-more/x.jsonl": line("a neighbour")})
    first = Read("s3://data/many", tmp_path)
    assert [question for question, _ in first.texts()] == list(map(str, range(1010)))

    opened.clear()
    put({"many/new.jsonl": line("new"), "many/0007.jsonl": line("8")})
    second = Read("s3://data/many", tmp_path)
    assert (second.texts()[7][0], second.texts()[-1][0]) == ("8", "new")
    assert sorted(opened) == ["s3://data/many/0007.jsonl", "s3://data/many/new.jsonl"]
    assert Read("s3://data/many", tmp_path).source.digest == second.source.digest
    assert len(Read("s3://data/many/000[12].jsonl", tmp_path).records) == 2


@pytest.mark.parametrize("copies", [1, 20])  # Asked for one by one, or listed.
def test_images_on_s3_are_fetched_once_and_again_when_they_change(tmp_path, put, opened, copies):
    three_pictures(tmp_path)
    red, green = ((tmp_path / name).read_bytes() for name in ("a.png", "b.png"))
    names = [f"../pictures/{number}.png" for number in range(copies)]
    rows = "".join(line("Q", image=name) for name in [*names, "../pictures/gone.png"])
    put({"set/rows/rows.jsonl": rows} | {f"set/{name[3:]}": red for name in names})
    first = Read("s3://data/set/rows/rows.jsonl", tmp_path / "cache")
    assert len(first.records) == copies
    assert "s3://data/set/pictures/gone.png cannot be read" in first.rejections[0].reason

    opened.clear()
    put({"set/pictures/0.png": green})
    second = Read("s3://data/set/rows/rows.jsonl", tmp_path / "cache")
    assert opened == ["s3://data/set/pictures/0.png"]
    assert second.source.images[0].digest != first.source.images[0].digest

    local = tiny.jsonl(tmp_path / "rows.jsonl", [tiny.row("Q", "A", image="0.png")])
    images = Read(local, tmp_path / "cache", images="s3://data/set/pictures/").source.images
    assert images == second.source.images[:1]


def test_interrupted_download_does_not_poison_the_cache(tmp_path, put, monkeypatch):
    put({"whole.jsonl": line("1") + line("2")})

    def cut_short(stream, copy, _):
        copy.write(stream.read(len(line("1"))))
        raise ConnectionResetError("reset")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Cannot reach .*: reset"):
        patch.setattr(shutil, "copyfileobj", cut_short)
        Read("s3://data/whole.jsonl", tmp_path)
    assert len(Read("s3://data/whole.jsonl", tmp_path).records) == 2

    (copy,) = tmp_path.glob("downloads/*/*")
    copy.write_text(line("1"))
    shutil.rmtree(tmp_path / "catalogs")
    assert len(Read("s3://data/whole.jsonl", tmp_path).records) == 2


def test_limit_streams_a_few_shards_and_stores_none(tmp_path, put, opened, monkeypatch):
    monkeypatch.setattr(scan, "LEAST_STREAMED_BYTES", 1000)
    put({f"huge/{i}.jsonl": "".join(line(f"{i} {j}") for j in range(50)) for i in range(40)})
    source = Read("s3://data/huge/", tmp_path, limit=20)
    assert len(source.records) == 20
    assert len({record.origin.file for record in source.records}) > 4
    assert len(opened) == 8
    assert not list(tmp_path.glob("downloads/*/*"))
    assert "first 80 rows" in source.source.catalog.summary.remarks[0].reason


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("s3://no-such-bucket/rows", "^The S3 bucket no-such-bucket does not exist.$"),
        ("s3://no-such-bucket/*.json", "^The S3 bucket no-such-bucket does not exist.$"),
        ("s3://data/nothing", "^There is nothing at s3://data/nothing.$"),
        ("gs://data/rows", "Download it first"),
    ],
)
def test_missing_place_gets_one_sentence(tmp_path, client, location, message):
    with pytest.raises(UserError, match=message):
        Read(location, tmp_path)


def test_bad_and_missing_credentials_get_one_sentence(tmp_path, monkeypatch):
    with s3_server(INITIAL_NO_AUTH_ACTION_COUNT="1") as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="data")
        with pytest.raises(
            UserError, match=r"^S3 refuses your credentials for s3://data/rows: .*$"
        ):
            Read("s3://data/rows", tmp_path)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            monkeypatch.setenv(name, str(tmp_path / "none"))
        with pytest.raises(UserError, match=r"^s3://data/rows needs AWS credentials"):
            Read("s3://data/rows", tmp_path)


def test_text_model_trains_from_s3_and_travels_by_dvc_push_and_pull(tmp_path, put):
    shard = io.BytesIO()
    np.save(shard, np.array(tiny.tokenizer().encode(" ".join(tiny.CORPUS * 20)), np.uint16))
    sums = [{"instruction": f"Is it {number}?", "output": "yes"} for number in range(40)]
    put({"text/0.npy": shard.getvalue(), "sums.json": json.dumps(sums)})
    workspace = Workspace(tmp_path).init(
        *("--data", "s3://data/sums.json", "--captions", "s3://data/text"),
        **{"model.vision": "null", "data.max_length": 64, "finetune.budget": "30 steps"},
    )
    workspace.repro()
    assert workspace.report("pretrain")["steps"] > 0
    assert workspace.report("evaluate")["exact_match"] == 1
    assert "shuffled" not in workspace.output
    config = json.loads((workspace.root / "artifacts/export/config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"]

    weights = workspace.root / "artifacts/export/model.safetensors"
    trained = weights.read_bytes()
    workspace.run("dvc", "remote", "add", "--default", "store", "s3://data/dvc")
    workspace.run("dvc", "push")
    for name in ("artifacts", "reports", ".dvc/cache", ".vlgraft"):
        shutil.rmtree(workspace.root / name)
    workspace.run("dvc", "pull")
    assert weights.read_bytes() == trained
    assert workspace.repro() == ["snapshot"]

    put({"text/1.npy": shard.getvalue()})
    assert workspace.repro("prepare@pretrain") == ["snapshot", "prepare@pretrain"]
