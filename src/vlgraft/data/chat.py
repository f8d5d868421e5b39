"""Renders dialogues with the model's own chat template, as inference will."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

# `apply_chat_template` calls this, but first copies every message, which takes longer than
# rendering it. The export stage checks that both give the same prompt.
from transformers.utils.chat_template_utils import _compile_jinja_template

from vlgraft.data.image_lines import FLATTEN_IMAGES
from vlgraft.data.records import UnusableRow
from vlgraft.errors import UserError

Message = tuple[str, str, str]  # The role, the content, and a JSON object of other keys or "".

WORD = "\ufdd1"  # No template or text has it, so it can be found again.
QUESTION: Message = ("user", "Q", "")
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)


def control_tokens(tokenizer: Any) -> dict[str, int]:
    added = tokenizer.added_tokens_decoder.items()
    return {token.content: token_id for token_id, token in added if token.special}


class ChatTemplate:
    """An answer is written as `prompt + opening + answer + closing + end_token`.

    These parts are found by rendering a made-up dialogue.
    """

    def __init__(self, tokenizer: Any) -> None:
        answer: Message = ("assistant", f"\t{WORD}\t", "")
        try:
            own = tokenizer.get_chat_template().removeprefix(FLATTEN_IMAGES)
            self._template = _compile_jinja_template(own)
            self._template.globals = dict(self._template.globals)  # A ChainMap is slow to copy.
            self._variables = {"documents": None, **tokenizer.special_tokens_map}
            prompt = self._render([QUESTION])
            as_last_turn = self._render([QUESTION, answer], as_prompt=False)
            as_history = self._render([QUESTION, answer, ("user", "\ufdd2", "")])
        except TemplateError as error:
            raise UserError(f"model.language: its chat template fails: {error}") from None
        if WORD not in as_last_turn or WORD not in as_history:
            raise UserError("model.language: its chat template leaves answers out.")

        self._trims = answer[1] not in as_history
        # Reasoning templates dress up the last turn, so the opening comes from an earlier one.
        before, _, later = as_history.partition(WORD if self._trims else answer[1])
        after = as_last_turn.partition(WORD)[2].removeprefix("\t")
        ends = [token for token in control_tokens(tokenizer) if token in after]
        self.end_token: str = min(ends, key=after.index, default=tokenizer.eos_token)
        # Nothing for most templates, and a space for Mistral's.
        self.opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        self.closing = after.partition(self.end_token)[0] if ends else ""
        self._before_question, _, self._after_question = later.partition("\ufdd2")
        # Captions all have one prompt.
        self._first_prompt = lru_cache(maxsize=256)(self._checked)

    def exchanges(
        self, messages: Sequence[Message], answers: Sequence[int], tools: str
    ) -> Iterator[tuple[str, str]]:
        """The prompt and the text, less its end token, of the messages that `answers` points to."""
        self._check_support(messages, tools)
        prompts = self._extended_prompts(messages, answers, tools) if len(answers) > 2 else None
        for number, index in enumerate(answers):
            render = self._first_prompt if index <= 2 else self._checked
            prompt = prompts[number] if prompts else render(tuple(messages[:index]), tools)
            if messages[index][2]:
                yield prompt, self._written_by_template(messages[: index + 1], tools, prompt)
            else:
                yield prompt, self.opening + self._trimmed(messages[index][1]) + self.closing

    def _extended_prompts(
        self, messages: Sequence[Message], answers: Sequence[int], tools: str
    ) -> list[str] | None:
        """Two renderings instead of one for each answer, if the last proves those between."""
        first, last = answers[0], answers[-1]
        if list(answers) != list(range(first, last + 1, 2)):
            return None
        prompts = [self._first_prompt(tuple(messages[:first]), tools)]
        for index in answers[:-1]:
            answer, question = self._trimmed(messages[index][1]), messages[index + 1][1]
            prompts.append(
                f"{prompts[-1]}{self.opening}{answer}"
                f"{self._before_question}{self._trimmed(question)}{self._after_question}"
            )
        return prompts if prompts[-1] == self._checked(messages[:last], tools) else None

    def _written_by_template(self, messages: Sequence[Message], tools: str, prompt: str) -> str:
        """Only the template knows how its model calls a tool or reasons."""
        whole = self._checked(messages, tools, as_prompt=False)
        answer, end, _ = whole[len(prompt) :].partition(self.end_token)
        if not (whole.startswith(prompt) and end):
            raise UnusableRow("the model's chat template cannot continue its prompt with this turn")
        return answer

    def _check_support(self, messages: Sequence[Message], tools: str) -> None:
        """A template drops what it does not know, without a word."""
        needs = {role for role, _, _ in messages} | ({"tools"} if tools else set())
        needs.update(*[json.loads(extras) for _, _, extras in messages if extras])
        for need, description in self._lacking.items():
            if need in needs:
                raise UnusableRow(f"the model's chat template has no place for {description}")

    @cached_property
    def _lacking(self) -> dict[str, str]:
        def call(name: str) -> Message:
            function = {"name": name, "arguments": {}}
            calls = [{"id": "123456789", "type": "function", "function": function}]
            return "assistant", "", json.dumps({"tool_calls": calls})

        result = ("tool", WORD, json.dumps({"tool_call_id": "123456789", "name": "f"}))
        thought = ("assistant", "A", json.dumps({"reasoning_content": WORD, "thinking": WORD}))
        tool = {"name": WORD, "description": "", "parameters": {"type": "object", "properties": {}}}
        probes: dict[str, tuple[str, list[Message], str]] = {
            "system": ("a system turn", [("system", WORD, ""), QUESTION], ""),
            "tool_calls": ("tool calls", [QUESTION, call(WORD)], ""),
            "tool": ("tool results", [QUESTION, call("f"), result], ""),
            "tools": ("tools", [QUESTION], json.dumps([{"type": "function", "function": tool}])),
            "thinking": ("reasoning", [QUESTION, thought], ""),
        }
        lacking = {need: description for need, (description, _, _) in probes.items()}
        for need, (_, messages, tools) in probes.items():
            with suppress(*TEMPLATE_ERRORS):
                if WORD in self._render(messages, tools, as_prompt=messages[-1][0] != "assistant"):
                    del lacking[need]
        return lacking

    def _trimmed(self, text: str) -> str:
        return text.strip() if self._trims else text

    def _checked(self, messages: Sequence[Message], tools: str, as_prompt: bool = True) -> str:
        try:
            return self._render(messages, tools, as_prompt)
        except TEMPLATE_ERRORS as error:
            raise UnusableRow(f"the model's chat template refuses it: {error}") from None

    def _render(self, messages: Sequence[Message], tools: str = "", as_prompt: bool = True) -> str:
        chat = [
            {"role": role, "content": content} | json.loads(extras)
            if extras
            else {"role": role, "content": content}
            for role, content, extras in messages
        ]
        return self._template.render(
            self._variables,
            messages=chat,
            tools=json.loads(tools) if tools else None,
            add_generation_prompt=as_prompt,
        )
