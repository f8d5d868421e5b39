"""Ranks and nodes under DeepSpeed's launcher, and what happens when a process dies."""

import csv
import ipaddress
import re

import psutil
import pytest
import torch

import tiny
from vlgraft.launch import RANK_FLAG, local_devices
from workspaces import Workspace, wait_for

needs_two_devices = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two GPUs or none")

MEET = """
import stages
from vlgraft.config.hardware import Hardware
from vlgraft.launch import become_rank

become_rank("meet", Hardware(num_devices=2))
from vlgraft.lifetime import leave_at_once
from vlgraft.train.ranks import join_ranks, leave_ranks, summed

join_ranks()
print(f"ranks: {summed(1)[0]}")
leave_ranks()
leave_at_once()
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("launch"), CXX="no-compiler-here")
    # Steps of three rows and then one: a rank gets only text, and a rank gets nothing.
    rows = [tiny.row("What?", "red " * (1 + 13 * i), image=f"images/{i}.png") for i in range(2)]
    rows += [tiny.row("Is it red?", "no"), tiny.row("Count.", "0 1 2 3 4 5 6 7 8 9")]
    data = tiny.jsonl(workspace.folder / "data/few.jsonl", rows)
    settings = {"finetune.batch_size": 3, "finetune.budget": "3 epochs", "model.precision": "fp32"}
    workspace.init(
        "--data", data, "--test", workspace.questions, "--set=hardware.num_devices=1", **settings
    )
    workspace.repro("finetune")
    workspace.alone, params = curves(workspace), (workspace.root / "params.yaml").read_text()
    workspace.reset = lambda: (workspace.root / "params.yaml").write_text(params)
    return workspace


@pytest.fixture(autouse=True)
def leaves_nothing_behind(workspace):
    workspace.reset()
    yield
    for each in workspace.processes():
        each.kill()


def curves(workspace):
    with (workspace.root / "reports/finetune_steps.csv").open() as file:
        return [float(step[key]) for step in csv.DictReader(file) for key in ("loss", "grad_norm")]


def ranks(workspace):
    commands = {each: " ".join(each.cmdline()) for each in workspace.processes()}
    return [each for each, text in commands.items() if RANK_FLAG in text and "launcher" not in text]


def steps_saved(workspace):
    return set(workspace.root.glob("checkpoints/*/step-*"))


def start_long_run(workspace, lr):
    endless = {"finetune.budget": "100000 steps", "finetune.checkpoint.every_steps": 5}
    workspace.set(**endless | {"finetune.lr": lr})
    before, process = steps_saved(workspace), workspace.start("dvc", "repro", "finetune")
    wait_for(lambda: steps_saved(workspace) - before or process.poll() is not None)
    assert process.poll() is None, workspace.log()
    return process


@needs_two_devices
def test_two_ranks_train_as_one_does_and_changed_code_starts_afresh(workspace):
    workspace.set(**{"hardware.num_devices": 2})
    with (workspace.root / "stages/finetune.py").open("a") as file:
        file.write('    print("a rank")\n')
    assert workspace.repro("finetune") == ["snapshot", "finetune"]
    assert (workspace.output.count("a rank"), "Resuming" in workspace.output) == (2, False)
    assert len(workspace.alone) == 12
    assert curves(workspace) == pytest.approx(workspace.alone, rel=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="both nodes would take the same GPU")
def test_two_launchers_as_two_nodes_finish_a_run(workspace):
    (workspace.root / "hosts").write_text("127.0.0.1 slots=1\nlocalhost slots=1  # The second.\n")
    nodes = {"hostfile": "hosts", "ssh": "false", "num_devices": "null", "zero_stage": 3}
    workspace.set(**{f"hardware.{key}": value for key, value in nodes.items()})
    with (workspace.root / "stages/finetune.py").open("a") as file:
        file.write('    print("node", __import__("os").environ.get("CROSS_RANK"))\n')
    second = workspace.start("env", "GLOO_SOCKET_IFNAME=lo", "vlgraft", "join", "1")
    first = workspace.run("env", "GLOO_SOCKET_IFNAME=lo", "dvc", "repro", "finetune")
    status, log = second.wait(60), workspace.log()
    assert (status, "node 0" in first, "node 1" in log) == (0, True, True), log
    assert curves(workspace) == pytest.approx(workspace.alone, rel=1e-4)


@needs_two_devices
def test_killing_dvc_stops_both_ranks_and_one_device_resumes_unless_lr_changes(workspace):
    workspace.set(**{"hardware.num_devices": 2})
    dvc = start_long_run(workspace, lr=0.001)
    assert len(ranks(workspace)) == 2
    sockets = [each for process in workspace.processes() for each in process.net_connections()]
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening
    assert all(ipaddress.ip_address(each).is_loopback for each in listening)
    dvc.kill()
    dvc.wait()
    wait_for(lambda: not workspace.processes(), seconds=60)
    (step,) = re.findall(r"Stopped after step (\d+)", workspace.log())

    workspace.set(**{"hardware.num_devices": 1})
    for lr, resumed in ((0.001, [step]), (0.002, [])):
        dvc = start_long_run(workspace, lr)
        dvc.terminate()
        dvc.wait()
        wait_for(lambda: not workspace.processes(), seconds=60)
        assert re.findall(r"Resuming after step (\d+)", workspace.log()) == resumed
    runs = [run for run, _ in workspace.mlflow_runs("finetune")][-2:]
    assert [(x.data.params["finetune.lr"], x.info.status) for x in runs] == [
        ("0.001", "KILLED"),
        ("0.002", "KILLED"),
    ]
    assert runs[0].data.params["hardware.num_devices"] == "2"


@needs_two_devices
def test_dead_rank_ends_the_stage_with_the_cause(workspace):
    workspace.set(**{"hardware.num_devices": 2})
    dvc = start_long_run(workspace, lr=0.003)
    ranks(workspace)[1].kill()
    assert dvc.wait(90) != 0
    assert re.search("ended by SIGKILL|lost contact with another rank", workspace.log())
    wait_for(lambda: not workspace.processes(), seconds=10)


def test_chosen_gpus_are_the_ones_that_are_launched(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert (local_devices(None), local_devices(1)) == (["3", "1"], ["3"])


@needs_two_devices
def test_two_launches_at_once_do_not_meet(workspace):
    (workspace.root / "meet.py").write_text(MEET)
    launches = [workspace.start("python", "-m", "meet") for _ in range(2)]
    assert [each.wait(300) for each in launches] == [0, 0]
    assert workspace.log().count("ranks: 2.0") == 4
