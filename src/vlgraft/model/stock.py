"""Saves and loads an export: a stock Llava or, with no encoder, a stock causal language model."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
)

from vlgraft.data.template import end_token_id
from vlgraft.model.graft import Graft
from vlgraft.model.llava import as_llava, llava_processor
from vlgraft.model.weights import hide_weight_bars

DEFAULT_MAX_NEW_TOKENS = 256  # transformers would stop after 20.


def save_export(graft: Graft, folder: Path) -> None:
    """It does not merge adapters."""
    model = graft.language if graft.is_text_only else as_llava(graft)
    model.generation_config = _generation_config(graft)
    model.save_pretrained(folder)
    (graft.tokenizer if graft.is_text_only else llava_processor(graft)).save_pretrained(folder)


def load_export(
    folder: Path, device: torch.device, trust_remote_code: bool = False
) -> tuple[Any, Any]:
    """The model and its processor or tokenizer, loaded as any user of transformers would."""
    hide_weight_bars()
    if is_llava(AutoConfig.from_pretrained(folder)):
        model = AutoModelForImageTextToText.from_pretrained(folder)
        processor = AutoProcessor.from_pretrained(
            folder, trust_remote_code=trust_remote_code, backend="pil"
        )
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
        processor = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        # Some releases of transformers default to SDPA, which drops the cap without a word.
        decoder_of(model).set_attn_implementation("eager")
    return model.requires_grad_(False).to(device), processor


def is_llava(config: Any) -> bool:
    return config.model_type == "llava"


def decoder_of(model: Any) -> Any:
    return model.model.language_model if is_llava(model.config) else model.base_model


def _generation_config(graft: Graft) -> Any:
    """Greedy, as `evaluate` scores it. The base model's sampling settings are left behind."""
    tokenizer = graft.tokenizer
    inherited = graft.language.generation_config.eos_token_id
    inherited = inherited if isinstance(inherited, list) else [inherited]
    special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    stops = [end_token_id(tokenizer), tokenizer.eos_token_id, *sorted(special & set(inherited))]
    return GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=list(dict.fromkeys(stops)),
        pad_token_id=tokenizer.pad_token_id,
        max_new_tokens=DEFAULT_MAX_NEW_TOKENS,
    )
