"""Assembles a graft's parts as a stock `LlavaForConditionalGeneration` and its processor."""

import copy
from typing import Any

import torch
from transformers import (
    GenerationConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from vlgraft.data.records import IMAGE_PLACEHOLDER
from vlgraft.data.template import end_token_id
from vlgraft.errors import UserError, first_line
from vlgraft.model.graft import Graft
from vlgraft.model.vision import FEATURE_LAYER, num_class_tokens, num_patches

DEFAULT_MAX_NEW_TOKENS = 256  # transformers would stop after 20.


def as_llava(graft: Graft) -> Any:
    """The model shares the graft's tower and decoder. It does not merge adapters."""
    decoder, head = graft.language.base_model, graft.language.get_output_embeddings()
    # Llava can tie its head only to embeddings of this name, which GPT-2's do not have.
    is_tied = dict(decoder.named_parameters()).get("embed_tokens.weight") is head.weight
    text_config = copy.deepcopy(graft.language.config)
    text_config.tie_word_embeddings = is_tied
    config = LlavaConfig(
        vision_config=copy.deepcopy(graft.tower.config),
        text_config=text_config,
        image_token_index=graft.tokenizer.convert_tokens_to_ids(IMAGE_PLACEHOLDER),
        image_seq_length=num_patches(graft.tower),
        vision_feature_layer=FEATURE_LAYER,
        vision_feature_select_strategy=_select_strategy(graft),
        tie_word_embeddings=is_tied,
        attn_implementation="eager",  # Only for the empty shell. A reload picks its own.
    )
    with torch.device("meta"):
        llava = LlavaForConditionalGeneration(config)
    llava.model.vision_tower, llava.model.language_model = graft.tower, decoder
    weights = graft.projector.stock_weights(decoder.dtype)
    llava.model.multi_modal_projector.load_state_dict(weights, assign=True)
    llava.lm_head.weight = head.weight if is_tied else torch.nn.Parameter(head.weight.clone())
    llava.generation_config = _generation_config(graft)
    return llava.eval()


def llava_processor(graft: Graft) -> Any:
    return LlavaProcessor(
        image_processor=graft.image_processor,
        tokenizer=graft.tokenizer,
        chat_template=graft.tokenizer.chat_template,
        patch_size=graft.tower.config.patch_size,
        vision_feature_select_strategy=_select_strategy(graft),
        num_additional_image_tokens=num_class_tokens(graft.tower),
    )


def check_exportable(graft: Graft) -> None:
    """Fails before training if stock Llava could not generate with this language model."""
    token_ids = torch.arange(1, 4, device=graft.language.device)[None]
    try:
        as_llava(graft).generate(input_ids=token_ids, min_new_tokens=2, max_new_tokens=2)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"model.language: stock Llava cannot run {graft.base_models.language.source} "
            f"({first_line(error)}), so it could not be exported. Choose another model."
        ) from None


def _select_strategy(graft: Graft) -> str:
    return "default" if num_class_tokens(graft.tower) else "full"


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
