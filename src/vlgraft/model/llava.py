"""A stock `LlavaForConditionalGeneration` and its processor, from a graft."""

import copy
from typing import Any

import torch
from transformers import LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor

from vlgraft.data.records import IMAGE_PLACEHOLDER
from vlgraft.model.compare import agree
from vlgraft.model.graft import Graft
from vlgraft.model.language import refusing_if_not_exportable
from vlgraft.model.sharding import runnable
from vlgraft.model.vision import num_class_tokens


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
        image_seq_length=graft.base_models.num_image_tokens(),
        vision_feature_layer=graft.vision_layer,
        vision_feature_select_strategy=_select_strategy(graft),
        tie_word_embeddings=is_tied,
        attn_implementation="eager",  # Only for the empty shell. A reload picks its own.
    )
    for part in (config.text_config, config.vision_config):
        part.name_or_path = ""  # It would be saved, and may be a folder on this machine.
    with torch.device("meta"):
        llava = LlavaForConditionalGeneration(config)
    llava.model.vision_tower, llava.model.language_model = graft.tower, decoder
    projector = llava.model.multi_modal_projector
    if graft.base_models.design.has_stock_projector:
        weights = graft.projector.folded_weights(decoder.dtype)
    else:  # `load_model` puts the real one in its place.
        shell = projector.state_dict().items()
        weights = {name: head.weight.new_zeros(each.shape) for name, each in shell}
    projector.load_state_dict(weights, assign=True)
    llava.lm_head.weight = head.weight if is_tied else torch.nn.Parameter(head.weight.clone())
    return llava.eval()


def llava_processor(graft: Graft) -> Any:
    return LlavaProcessor(
        image_processor=graft.image_processor,
        tokenizer=graft.tokenizer,
        chat_template=graft.tokenizer.chat_template,
        patch_size=graft.tower.config.patch_size * graft.base_models.design.pixel_shuffle,
        vision_feature_select_strategy=_select_strategy(graft),
        num_additional_image_tokens=num_class_tokens(graft.tower),
    )


@torch.no_grad()
def check_exportable(graft: Graft) -> None:
    """Fails before training unless stock Llava generates as the language model itself would."""
    language = graft.language
    with refusing_if_not_exportable(graft.base_models.language), runnable(language):
        embed = language.get_input_embeddings()
        # Like the embeddings of an image, these belong to no token.
        prompt = embed(torch.arange(8, device=language.device)[None]).roll(1, dims=-1)
        output = as_llava(graft).generate(
            inputs_embeds=prompt,
            max_new_tokens=2,
            eos_token_id=[],
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        whole = torch.cat([prompt, embed(output.sequences[:, :1])], dim=1)
        states = language.base_model(inputs_embeds=whole, use_cache=False)[0][:, -1]
        if not agree(output.logits[-1], language.get_output_embeddings()(states), language.dtype):
            raise ValueError("its state is lost between tokens")


def _select_strategy(graft: Graft) -> str:
    return "default" if num_class_tokens(graft.tower) else "full"
