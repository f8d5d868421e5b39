"""What `pretrain` and `finetune` share: run the loop, log its steps, save the bundle."""

from collections import deque

from datasets import load_from_disk

from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.console import is_first_rank, progress
from vlgraft.model.bundle import save_bundle
from vlgraft.model.device import local_device, resolve_precision
from vlgraft.model.graft import Graft
from vlgraft.model.llava import check_exportable
from vlgraft.model.lora import add_adapter, check_targets
from vlgraft.reports import write_curves, write_report
from vlgraft.snapshot import pinned_models
from vlgraft.tracking import tracked_run
from vlgraft.train.engine import leave_ranks
from vlgraft.train.session import Training
from vlgraft.train.statistics import run_metrics, step_metrics


def new_graft(settings: Settings) -> Graft:
    precision = resolve_precision(settings.model.precision)
    graft = Graft.from_base_models(
        pinned_models(settings), precision, local_device(), settings.seed
    )
    # Faults that would otherwise surface only after hours of training.
    check_targets(graft.language, settings.finetune.lora)
    if graft.is_text_only:  # With no projector, the adapters are what both stages train.
        graft.adapter = add_adapter(graft.language, settings.finetune.lora, settings.seed)
    else:
        check_exportable(graft)
    return graft


def train_and_record(stage: str, graft: Graft, settings: Settings) -> None:
    dataset = load_from_disk(paths.PREPARED / stage)
    training = Training(
        graft,
        dataset,
        getattr(settings, stage),
        settings.hardware,
        settings.seed,
        paths.FEATURE_CACHE,
    )
    if not is_first_rank():
        deque(training.run(), maxlen=0)
        leave_ranks()
        return

    with tracked_run(stage, settings) as run:
        results, curves = [], []
        steps = training.run()
        for result in (bar := progress(steps, stage.capitalize(), "steps", len(training.steps))):
            metrics = step_metrics(result)
            run.log_metrics(metrics, result.step)
            bar.set_postfix_str(f"loss {result.loss:.3f}", refresh=False)
            results.append(result)
            curves.append({"step": result.step} | metrics)
        leave_ranks()
        save_bundle(graft, paths.ARTIFACTS / stage)
        write_curves(stage, curves)
        write_report(stage, run_metrics(results))
        run.log_folder(paths.ARTIFACTS / stage, "bundle")
