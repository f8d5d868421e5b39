"""Times training beside its peers: `python -m benchmarks.training [PATTERN]...`, or `make bench`.

A pattern such as `0.5b/lora/*` picks cases, and `--list` shows them. Each result replaces its own
entry in `reports/benchmark.json`, so a long run can be made in pieces.
"""

import csv
import json
import sys
import tempfile
import time
from fnmatch import fnmatch
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks import commands
from benchmarks.cases import CASES, Case
from benchmarks.fixtures import SIZES, write_models, write_rows
from vlgraft import paths
from vlgraft.model.device import DTYPES, local_device, resolve_precision
from vlgraft.model.onednn import linear
from vlgraft.model.weights import hide_weight_bars

ON_GPU = torch.cuda.is_available()
FOLDER = (paths.CACHE / "benchmark").absolute()  # Models and images stay between runs.
REPORT = paths.report("benchmark").absolute()
USUAL_CASES = ["135m/*", "0.5b/*", "7b/*"] if ON_GPU else ["135m/projector/*", "135m/lora/*"]
PEERS = ["trainer+liger", "trainer+compile", "trl+liger"] if ON_GPU else ["trainer", "trl"]
GPU_TEXT_PEERS = ["trl+liger+flat"] * ON_GPU


def rows_file(case: Case) -> Path:
    path = FOLDER / f"{case.name.replace('/', '-')}.jsonl"
    return write_rows(path, case.work.rows, case.num_rows, case.rows_per_image)


def time_ours(case: Case) -> dict[str, Any]:
    """The real stage in a new workspace. Only what the case is about is set."""
    stage, rows, models = case.work.stage, rows_file(case), FOLDER / case.size
    settings = {
        "model.language": models / "language",
        "model.vision": models / "vision" if case.work.has_images else None,
        "data.test.source": rows,  # Or some rows would be held out.
        f"data.{stage}.source": rows,
        f"{stage}.budget": "2 epochs",
        f"{stage}.parts": case.work.parts,
        f"{stage}.fp8": str(case.fp8).lower(),
        "hardware.num_devices": 1,
    }
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        workspace = Path(scratch)
        commands.init(workspace, rows, settings)
        before = ("snapshot", "tokenizer", f"prepare@{stage}")
        found = {"prepare_seconds": round(sum(commands.stage(x, workspace) for x in before), 1)}
        # A GPU runs it twice: the second time with the compiled kernels, and nothing else, kept.
        for start in ("cold", "warm")[: 1 + ON_GPU]:
            commands.run("rm", "-rf", paths.CHECKPOINTS, paths.FEATURE_CACHE, cwd=workspace)
            commands.stage(stage, workspace, TORCHINDUCTOR_CACHE_DIR=str(workspace / "kernels"))
            report, seconds = _read_run(workspace, stage)
            first, later = seconds[: case.steps_in_epoch], seconds[case.steps_in_epoch :]
            if ON_GPU:  # Packs have one shape, so all compiling falls in step 1.
                found[f"{start}_seconds_to_step_1"] = round(report["startup_seconds"] + first[0], 1)
                found[f"{start}_compile_seconds"] = round(first[0] - max(first[1:]), 1)
                first[0] = max(first[1:])
    # The first images are encoded before step 1, and belong to the epoch all the same.
    epoch = sum(first) + report["calibration_seconds"]
    found["rows_per_second"] = round(case.num_rows / epoch, 3)
    found["later_rows_per_second"] = round(case.num_rows / sum(later), 3)
    found["startup_seconds"] = round(report["startup_seconds"] - report["calibration_seconds"], 1)
    found["tokens_per_row"] = report["tokens"] / report["rows"]
    return found | {key: report[key] for key in ("peak_memory_gb", "data_wait_share")}


@cache
def time_fastest_peer(case: Case) -> dict[str, Any]:
    def ask(peer: str, *size: str) -> Any:
        arguments = case.name, peer, FOLDER / case.size, rows_file(case), *size
        return json.loads(
            commands.run("python", "-m", "benchmarks.peers", *arguments).splitlines()[-1]
        )

    tried: dict[tuple[str, str], float] = {}
    failed = {}
    for peer in PEERS + ([] if case.work.has_images else GPU_TEXT_PEERS):
        try:
            tried |= {(peer, size): rate for size, rate in ask(peer).items()}
        except RuntimeError as error:
            failed[peer] = str(error).strip().splitlines()[-1]
            print(f"  {peer} could not run: {failed[peer]}")
    for peer, size in sorted(tried, key=tried.__getitem__, reverse=True):
        try:
            found = ask(peer, size)
        except RuntimeError as error:  # The epoch's longest rows may not fit at this size.
            failed[f"{peer} at {size}"] = str(error).strip().splitlines()[-1]
            continue
        trials = {f"{name} at {rows}": round(rate) for (name, rows), rate in tried.items()}
        return {"name": peer, "micro_batch": int(size), **found, "tried": trials, "failed": failed}
    raise RuntimeError(f"No peer could run {case.name}: {failed}")


def compare(case: Case) -> dict[str, Any]:
    # A peer does the same work whichever rows share an image, so it is timed once for both.
    peer = dict(
        time_fastest_peer(case._replace(fp8=False, rows_per_image=case.work.has_images * 1))
    )
    ours = time_ours(case)
    tokens = ours.pop("tokens_per_row")
    for side, sharing in ((ours, case.rows_per_image), (peer, 1)):
        side["tokens_per_second"] = round(side["rows_per_second"] * tokens)
        operations = side["rows_per_second"] * _operations_per_row(case, tokens, sharing)
        side["share_of_peak"] = round(operations / _peak_operations(), 3)
    return {
        "case": case.name,
        "ours": ours["rows_per_second"],
        "peer": peer["rows_per_second"],
        "ratio": round(ours["rows_per_second"] / peer["rows_per_second"], 2),
        **({"rows_per_image": case.rows_per_image} if case.rows_per_image else {}),
        "models": SIZES[case.size].title,
        "device": torch.cuda.get_device_name()
        if ON_GPU
        else f"{torch.get_num_threads()} CPU threads",
        "precision": resolve_precision("auto"),
        "rows": case.num_rows,
        "rows_per_step": case.settings.batch_size,
        "peak_tflops": round(_peak_operations() / 1e12, 3),
        "ours_details": ours,
        "peer_details": peer,
    }


def _read_run(workspace: Path, stage: str) -> tuple[dict[str, Any], list[float]]:
    """The stage's report, and each step's seconds by the clock, logging included."""
    steps = list(csv.DictReader((workspace / paths.curves(stage)).read_text().splitlines()))
    later = (float(end["ended_at"]) - float(start["ended_at"]) for start, end in pairwise(steps))
    report = json.loads((workspace / paths.report(stage)).read_text())
    return report, [float(steps[0]["step_seconds"]), *later]


def _operations_per_row(case: Case, tokens: float, rows_per_image: int) -> float:
    """An estimate of the products that must be done: none for padding, attention or adapters."""
    _, vision, text = SIZES[case.size]
    width, grouping = text.hidden_size, text.num_key_value_heads / text.num_attention_heads
    decoder = (
        text.num_hidden_layers * width * (2 * width * (1 + grouping) + 3 * text.intermediate_size)
    )
    encoder = vision.hidden_size * (4 * vision.hidden_size + 2 * vision.intermediate_size)
    own, shared = tokens - case.patches, case.patches / max(1, rows_per_image)
    is_whole = "language" in case.work.parts
    head = width * text.vocab_size * own * (1 if is_whole else 0.6)
    passes = 6 if is_whole else 4
    return (
        passes * (decoder * (own + shared) + head)
        + 2 * encoder * (vision.num_hidden_layers - 1) * shared
    )


@cache
def _peak_operations() -> float:
    """Each second, in the fastest of some large matrix products."""
    side, best = 8192 if ON_GPU else 2048, 0.0
    matrix = torch.randn(side, side, dtype=DTYPES[resolve_precision("auto")], device=local_device())
    for product in [linear, torch.nn.functional.linear] * 10:
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        best = max(best, 2 * side**3 / (time.perf_counter() - started))
    return best


def main(patterns: list[str]) -> None:
    if patterns == ["--list"]:
        print(*(case.name for case in CASES), sep="\n")
        return
    cases = [x for x in CASES if any(fnmatch(x.name, each) for each in patterns or USUAL_CASES)]
    if not cases:
        sys.exit("No case matches. `--list` shows them.")
    if ON_GPU and not (find_spec("liger_kernel") and find_spec("trl")):
        sys.exit("The peers need Liger and TRL: pip install '.[bench]'")
    for case in cases:
        write_models(FOLDER / case.size, SIZES[case.size])
        result = compare(case)
        print("{case}: {ours} rows/s against {peer}: {ratio} times".format(**result), flush=True)
        known = {x["case"]: x for x in json.loads(REPORT.read_text())} if REPORT.exists() else {}
        REPORT.parent.mkdir(exist_ok=True)
        REPORT.write_text(json.dumps([*(known | {case.name: result}).values()], indent=2) + "\n")


if __name__ == "__main__":
    hide_weight_bars()
    main(sys.argv[1:])
