"""Merges the fine-tuned bundle into a stock model, and checks it."""

from stages import run_stage
from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.console import say
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle
from vlgraft.reports import write_report
from vlgraft.train.checkpoints import remove_finished


def main(settings: Settings) -> None:
    remove_finished(paths.CHECKPOINTS, "finetune")
    bundle, trust = paths.ARTIFACTS / "finetune", settings.model.trust_remote_code
    error = export_bundle(bundle, paths.MERGED, local_device(), trust)
    write_report("merge", {"logit_error": error})
    say(f"Wrote {paths.MERGED}. Reloaded, its logits are within {error:.1e} of the trained ones.")


if __name__ == "__main__":
    run_stage(main)
