"""Teaches a model's tokenizer and chat template about images.

Training renders rows with the very template that is exported, so the two cannot drift apart.
"""

import json
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from vlgraft.config.pretrained import Pretrained
from vlgraft.data.records import IMAGE_PLACEHOLDER
from vlgraft.errors import UserError

# Runs before the model's own template. It flattens content parts to the plain strings that a
# text model's template expects, with each image on a line of its own.
FLATTEN_IMAGES = """\
{%- set flattened = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set turn = namespace(text='') -%}
    {%- if message['content'] is string -%}
        {%- set turn.text = message['content'] -%}
    {%- else -%}
        {%- for part in message['content'] or [] -%}
            {%- set is_image = part['type'] in ('image', 'image_url') -%}
            {%- set turn.text = turn.text + ('<image>' if is_image else part['text']) -%}
        {%- endfor -%}
    {%- endif -%}
    {%- if '<image>' in turn.text -%}
        {%- set parts = turn.text.split('<image>') | map('trim') | join('\\n<image>\\n') -%}
        {%- set turn.text = parts | replace('\\n\\n<image>', '\\n<image>') | trim -%}
    {%- endif -%}
    {%- set flattened.messages = flattened.messages + [dict(message, content=turn.text)] -%}
{%- endfor -%}
{%- set messages = flattened.messages -%}
"""

# For base models, which come with no template.
PLAIN_TEMPLATE = """\
{%- for message in messages -%}
    {{- message['role'] | capitalize + ':\\n' + message['content'] -}}
    {{- (eos_token if message['role'] == 'assistant' else '') + '\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- 'Assistant:\\n' -}}{%- endif -%}
"""


def load_tokenizer(language: Pretrained) -> Any:
    """The model's tokenizer, with an image token and a template that places it."""
    tokenizer = language.load(AutoTokenizer, padding_side="left")
    if not tokenizer.is_fast or tokenizer.eos_token is None:
        raise UserError(
            f"model.language: {language.source} needs a tokenizer.json with an "
            "end-of-sequence token."
        )
    if tokenizer.chat_template:
        template = tokenizer.get_chat_template()
    else:
        starts_with_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        template = "{{- bos_token -}}\n" * starts_with_bos + PLAIN_TEMPLATE
    tokenizer.chat_template = FLATTEN_IMAGES + template
    if header := AnswerFormat.of(tokenizer).opening.rstrip(" "):
        # Some templates leave the assistant's header out of the prompt, for the model to write.
        literal = json.dumps(header, ensure_ascii=False)
        tokenizer.chat_template += "{%- if add_generation_prompt %}{{ " + literal + " }}{% endif %}"
    # The template alone writes these. Otherwise `processor(text=prompt)` would add a second BOS.
    tokenizer.add_bos_token = tokenizer.add_eos_token = False
    tokenizer.add_tokens([IMAGE_PLACEHOLDER], special_tokens=True)
    # Gemma 3 names an image token of its own, which Llava's processor would prefer to ours.
    if hasattr(tokenizer, "image_token"):
        tokenizer.image_token = IMAGE_PLACEHOLDER
        for options in (tokenizer.init_kwargs, *tokenizer.init_kwargs.values()):
            if isinstance(options, dict) and "image_token" in options:
                options["image_token"] = IMAGE_PLACEHOLDER
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    return tokenizer


def render(tokenizer: Any, messages: list[tuple[str, str]], as_prompt: bool) -> str:
    chat = [{"role": role, "content": content} for role, content in messages]
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=as_prompt)


def control_tokens(tokenizer: Any) -> dict[str, int]:
    added = tokenizer.added_tokens_decoder.items()
    return {token.content: token_id for token_id, token in added if token.special}


@dataclass(frozen=True)
class AnswerFormat:
    """How a template writes an answer: `prompt + opening + answer + closing + end_token`."""

    opening: str  # Nothing for most templates, and a space for Mistral's.
    closing: str
    end_token: str
    trims: bool
    keeps_system: bool

    @classmethod
    def of(cls, tokenizer: Any) -> "AnswerFormat":
        """Finds out by rendering a made-up dialogue."""
        question, word = ("user", "Q"), "\ufdd1"
        answer = ("assistant", f"\t{word}\t")
        try:
            prompt = render(tokenizer, [question], as_prompt=True)
            as_last_turn = render(tokenizer, [question, answer], as_prompt=False)
            as_history = render(tokenizer, [question, answer, question], as_prompt=True)
        except TemplateError as error:
            raise UserError(f"model.language: its chat template fails: {error}") from None
        if word not in as_last_turn or word not in as_history:
            raise UserError("model.language: its chat template leaves answers out.")

        trims = answer[1] not in as_history
        written = word if trims else answer[1]
        # Reasoning templates dress up the last turn, so the opening comes from an earlier one.
        before = as_history.partition(written)[0]
        after = as_last_turn.partition(word)[2].removeprefix("\t")
        ends = [token for token in control_tokens(tokenizer) if token in after]
        end_token = min(ends, key=after.index, default=tokenizer.eos_token)
        return cls(
            opening=before.removeprefix(prompt) if before.startswith(prompt) else "",
            closing=after.partition(end_token)[0] if ends else "",
            end_token=end_token,
            trims=trims,
            keeps_system=word in _render_or_nothing(tokenizer, [("system", word), question]),
        )


def end_token_id(tokenizer: Any) -> int:
    return tokenizer.convert_tokens_to_ids(AnswerFormat.of(tokenizer).end_token)


def _render_or_nothing(tokenizer: Any, messages: list[tuple[str, str]]) -> str:
    try:
        return render(tokenizer, messages, as_prompt=True)
    except TemplateError:
        return ""
