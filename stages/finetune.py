"""Trains LoRA adapters and the projector on instructions."""

from stages import run_stage
from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.launch import become_rank


def main(settings: Settings) -> None:
    become_rank("stages.finetune", settings.hardware.num_devices)

    from stages.training import new_graft, train_and_record
    from vlgraft.model.bundle import load_bundle
    from vlgraft.model.device import local_device, resolve_precision
    from vlgraft.model.lora import add_adapter

    if settings.data.pretrain.source is None:
        graft = new_graft(settings)
    else:
        trust, precision = settings.model.trust_remote_code, settings.model.precision
        pretrained = paths.ARTIFACTS / "pretrain"
        graft = load_bundle(pretrained, local_device(), trust, resolve_precision(precision))
    if graft.adapter is None:
        graft.adapter = add_adapter(graft.language, settings.finetune.lora, settings.seed)
    train_and_record("finetune", graft, settings)


if __name__ == "__main__":
    run_stage(main)
