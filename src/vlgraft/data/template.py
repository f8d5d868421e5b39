"""Gives a model's tokenizer a chat template if it has none, and teaches both about images."""

import json
from typing import Any

from transformers import AutoTokenizer

from vlgraft.config.pretrained import Pretrained
from vlgraft.data.chat import ChatTemplate
from vlgraft.data.image_lines import FLATTEN_IMAGES
from vlgraft.data.records import IMAGE_PLACEHOLDER
from vlgraft.errors import UserError

# For base models, which come with no template.
PLAIN_TEMPLATE = """\
{%- for message in messages -%}
    {{- message['role'] | capitalize + ':\\n' + message['content'] -}}
    {{- (eos_token if message['role'] == 'assistant' else '') + '\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- 'Assistant:\\n' -}}{%- endif -%}
"""


def load_tokenizer(language: Pretrained, with_images: bool = True) -> Any:
    return adapt_tokenizer(load_stock_tokenizer(language), with_images)


def load_stock_tokenizer(language: Pretrained) -> Any:
    tokenizer = language.load(AutoTokenizer, padding_side="left")
    if not tokenizer.is_fast or tokenizer.eos_token is None:
        raise UserError(
            f"model.language: {language.source} needs a tokenizer.json with an "
            "end-of-sequence token."
        )
    return tokenizer


def opening_ids(stock_tokenizer: Any) -> list[int]:
    """What it puts before any text: a BOS token, or nothing."""
    bos = stock_tokenizer.bos_token_id
    return [bos] if stock_tokenizer.encode("a")[0] == bos else []


def adapt_tokenizer(tokenizer: Any, with_images: bool) -> Any:
    """Changes a stock tokenizer into the one that trains and ships."""
    if tokenizer.chat_template:
        template = tokenizer.get_chat_template()
    else:
        template = "{{- bos_token -}}\n" * len(opening_ids(tokenizer)) + PLAIN_TEMPLATE
    tokenizer.chat_template = FLATTEN_IMAGES * with_images + template
    if header := ChatTemplate(tokenizer).opening.rstrip(" "):
        # Some templates leave the assistant's header out of the prompt, for the model to write.
        literal = json.dumps(header, ensure_ascii=False)
        tokenizer.chat_template += "{%- if add_generation_prompt %}{{ " + literal + " }}{% endif %}"
    if with_images:
        _add_image_token(tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    return tokenizer


def end_token_id(tokenizer: Any) -> int:
    return tokenizer.convert_tokens_to_ids(ChatTemplate(tokenizer).end_token)


def _add_image_token(tokenizer: Any) -> None:
    # The template alone writes these. Otherwise `processor(text=prompt)` would add a second BOS.
    tokenizer.add_bos_token = tokenizer.add_eos_token = False
    tokenizer.add_tokens([IMAGE_PLACEHOLDER], special_tokens=True)
    # Gemma 3 names an image token of its own, which Llava's processor would prefer to ours.
    if hasattr(tokenizer, "image_token"):
        tokenizer.image_token = IMAGE_PLACEHOLDER
        for options in (tokenizer.init_kwargs, *tokenizer.init_kwargs.values()):
            if isinstance(options, dict) and "image_token" in options:
                options["image_token"] = IMAGE_PLACEHOLDER
