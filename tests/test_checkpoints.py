"""Saving, rotating, mirroring and resuming, in one process."""

import itertools
import os
import resource
import shutil
import signal
import threading
from unittest.mock import Mock

import boto3
import pytest
import torch
from s3fs import S3FileSystem
from safetensors.torch import load_file

import tiny
from helpers import base_models, new_graft, new_training
from servers import s3_server
from vlgraft import lineage
from vlgraft.config.schema import Settings
from vlgraft.config.training import Checkpointing
from vlgraft.errors import Stopped, UserError
from vlgraft.train.checkpoints import Checkpoints, remove_finished
from vlgraft.train.resumable import ResumableRun


@pytest.fixture
def run(tmp_path):
    models = base_models(tmp_path)

    def run(name="a", at=None, root="checkpoints", precision="fp32", training=None, **checkpoint):
        """`at` maps a step to what happens just before it is saved."""
        run.graft = new_graft(models, precision, dropout=0.2)
        options = {"budget": "6 steps", "lr": 0.01} | (training or {})
        run.last = ResumableRun(tmp_path / root, f"finetune-{name}", Checkpointing(**checkpoint))
        session = new_training(tmp_path, run.graft, progress=run.last.progress, **options)
        run.steps = []
        for result in run.last.steps(session, tmp_path / "output"):
            run.steps.append(result.step)
            (at or {}).get(result.step, lambda: None)()
        return {path.name: load_file(path) for path in tmp_path.glob("output/**/*.safetensors")}

    run.saved = lambda name="a": sorted(
        int(path.name[5:]) for path in (tmp_path / f"checkpoints/finetune-{name}").glob("step-*")
    )
    return run


@pytest.fixture(autouse=True)
def restores_signal_handlers():
    """A run that is asked to stop keeps its own until the process ends."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def identical(first, second):
    assert len(first) == 2
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_sigterm_saves_and_the_rest_is_bit_identical_with_dropout(run, precision):
    unbroken = run("unbroken", precision=precision)
    with pytest.raises(Stopped, match="after step 3"):
        run(at={2: terminate}, precision=precision)
    assert run.saved() == [3]
    key = run.last.key
    identical(run(precision=precision), unbroken)
    assert (run.steps, len(run.last.progress.steps), run.last.key) == ([4, 5, 6], 6, key)
    identical(
        run(precision=precision), unbroken
    )  # Killed after the last step, before DVC's record.
    assert run.steps == []


def test_cadence_and_rotation(run):
    run(every_steps=2, keep=5)
    run("timed", every_minutes=1e-9, keep=3)
    run("rarely")
    assert [run.saved(name) for name in ("a", "timed", "rarely")] == [[2, 4, 6], [4, 5, 6], [6]]


def test_best_is_spared_and_its_rows_are_not_trained_on(tmp_path, run):
    # Learning the other rows by heart makes the held-back ones less likely.
    rows = [tiny.row("Q", f"{word} " * 3) for word in ("red", "teal", "blue", "green", "yes", "no")]
    training = {"rows": rows, "validation": {"rows": 2}, "lr": 0.05, "batch_size": 9}
    run(training=training, every_steps=1, keep=1, keep_best=True)
    assert {each.rows for each in run.last.progress.steps} == {4}
    losses = {step: each.loss for step, each in run.last.progress.validations.items()}
    best = min(losses, key=losses.get)
    assert best < 6
    assert run.saved() == [best, 6]
    remove_finished(tmp_path / "checkpoints", "finetune")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["finetune-a-best"]


@pytest.mark.parametrize("name", ["resume/optimizer-00000.safetensors", "checkpoint.json"])
def test_damaged_checkpoint_falls_back_and_says_so(tmp_path, run, capsys, name):
    unbroken = run("unbroken")
    with pytest.raises(Stopped):
        run(at={3: terminate}, every_steps=2)
    path = tmp_path / "checkpoints/finetune-a/step-000000004" / name
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    identical(run(every_steps=2), unbroken)
    assert run.steps == [3, 4, 5, 6]
    assert f"step-000000004 is damaged, in {name}" in capsys.readouterr().out


def test_full_disk_or_overflow_ends_the_run_with_the_last_checkpoint_whole(run):
    unbroken, limits = run("unbroken"), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(UserError, match="disk is full, so step 4 was not saved"):
            run(
                at={4: lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, limits[1]))},
                every_steps=2,
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(UserError, match="overflowed at step 4"):
        run(at={3: lambda: run.graft.language.model.norm.weight.data.fill_(3e38)}, every_steps=2)
    assert run.saved() == [2]
    identical(run(), unbroken)


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", address)
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="runs")
        yield S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


def mirrored(bucket, prefix):
    return sorted(
        int(key.split("/")[-2][5:]) for key in bucket.glob(f"{prefix}/*/*/checkpoint.json")
    )


def test_fresh_machine_resumes_from_the_mirror_past_a_damaged_copy(tmp_path, run, bucket):
    unbroken, options = run("unbroken"), {"every_steps": 2, "mirror": "s3://runs/fresh"}
    with pytest.raises(Stopped):
        run(at={3: terminate}, **options)
    key = run.last.key
    assert mirrored(bucket, "runs/fresh") == [2, 4]
    bucket.pipe("runs/fresh/finetune-a/step-000000004/projector.safetensors", b"oops")
    identical(run(root="another machine", **options), unbroken)
    assert (run.steps, run.last.key) == ([3, 4, 5, 6], key)
    assert mirrored(bucket, "runs/fresh")[-1] == 6
    assert len(mirrored(bucket, "runs/fresh")) == 2


def test_upload_runs_behind_training_and_a_failed_one_removes_nothing(
    run, bucket, monkeypatch, capsys
):
    options = {"every_steps": 1, "keep": 1, "mirror": "s3://runs/flaky"}
    with pytest.raises(Stopped):
        run(at={1: terminate}, **options)
    assert mirrored(bucket, "runs/flaky") == [2]
    trained, calls, put = threading.Event(), itertools.count(), S3FileSystem._put_file

    async def stalls_and_fails(self, *arguments, **more):
        if next(calls) > 2:
            assert trained.wait(60)
            raise ConnectionResetError("reset")
        await put(self, *arguments, **more)

    monkeypatch.setattr(S3FileSystem, "_put_file", stalls_and_fails)
    run(at={6: trained.set}, **options)
    assert mirrored(bucket, "runs/flaky") == [2]
    assert "step-000000006 was not mirrored" in capsys.readouterr().out


def test_best_checkpoint_whose_upload_failed_goes_with_the_next(tmp_path, bucket, monkeypatch):
    settings = Checkpointing(keep=1, mirror="s3://runs/best")
    for step, best in [(1, 1), (2, 2), (3, 2)]:
        with monkeypatch.context() as patch:
            files = Checkpoints(tmp_path, "run", settings)
            if step == 2:
                patch.setattr(files._mirror._fs, "put_file", Mock(side_effect=ConnectionError))
            files.commit(files.new_partial(), step, {}, best)
            files.close(is_finished=False)
        assert mirrored(bucket, "runs/best") == {1: [1], 2: [1], 3: [2, 3]}[step]
    assert Checkpoints(tmp_path / "fresh", "run", settings).first_whole([1, 2, 3])[0] == 2


def test_unreachable_mirror_fails_before_training_from_scratch(run, bucket):
    with pytest.raises(
        UserError, match=r"checkpoint\.mirror: The S3 bucket nowhere does not exist"
    ):
        run(mirror="s3://nowhere/runs")


def test_init_from_s3_is_the_same_bundle_and_a_change_to_it_is_seen(
    tmp_path, run, bucket, monkeypatch
):
    run()
    monkeypatch.chdir(tmp_path)
    local = shutil.copytree("checkpoints/finetune-a/step-000000006", "bundle")
    bucket.put(local, "runs/bundle", recursive=True)

    def digest(location):
        return lineage.stage_inputs("finetune", Settings(finetune={"init_from": location}))[
            "init_from"
        ]

    assert digest("s3://runs/bundle") == digest(local)
    fetched = lineage.starting_bundle(
        "finetune", Settings(finetune={"init_from": "s3://runs/bundle"})
    )
    assert (fetched / "adapter/adapter_config.json").is_file()
    bucket.pipe("runs/bundle/projector.safetensors", b"other")
    assert digest("s3://runs/bundle") != digest(local)
    for location, message in {
        "language": "not a bundle",
        "artifacts/finetune": "DVC replaces",
        "checkpoints/finetune-a/step-000000006": "will be cleared away",
    }.items():
        with pytest.raises(UserError, match=message):
            digest(location)
