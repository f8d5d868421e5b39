"""Where a model will run, which its settings and base models decide before any training."""

from vlgraft.config.pretrained import BaseModels

VLLM_TOWERS = ("clip_vision_model", "siglip_vision_model")


def serving_targets(models: BaseModels) -> dict[str, str]:
    targets = {"vlgraft chat, vlgraft.Chat, MLflow": "yes"}
    transformers = "transformers (from_pretrained, pipeline, serve)"
    if not models.design.is_stock:
        reason = "no, as no stock model has this projector or these soft prompts"
        return targets | {transformers: f"{reason}. Use vlgraft.load_model", "vLLM": reason}
    vllm = f"untested. It should, if it has the architecture {models.language_config().model_type}"
    if models.vision and (tower := models.vision_config().model_type) not in VLLM_TOWERS:
        vllm = f"no, as its Llava takes CLIP and SigLIP encoders, and this one is {tower}"
    return targets | {transformers: "yes", "vLLM": vllm}
