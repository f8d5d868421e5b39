"""Merges the fine-tuned bundle into a stock model, and checks it."""

from stages import run_stage
from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.console import say
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle
from vlgraft.reports import write_report
from vlgraft.tracking.run import tracked_run
from vlgraft.train.checkpoints import remove_finished


def main(settings: Settings) -> None:
    remove_finished(paths.CHECKPOINTS, "finetune")
    with tracked_run("export", settings) as run:
        bundle, trust = paths.ARTIFACTS / "finetune", settings.model.trust_remote_code
        error = export_bundle(bundle, paths.EXPORT, local_device(), trust)
        size = sum(file.stat().st_size for file in paths.EXPORT.rglob("*") if file.is_file())
        numbers = {"logit_error": error, "size_gb": round(size / 1e9, 3)}
        write_report("export", numbers)
        run.log_metrics(numbers)
    say(f"Wrote {paths.EXPORT}. Reloaded, its logits are within {error:.1e} of the trained ones.")


if __name__ == "__main__":
    run_stage(main)
