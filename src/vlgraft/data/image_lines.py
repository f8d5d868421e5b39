"""Puts each image of a turn on a line of its own: in the exported template, and in training."""

from collections.abc import Iterable

from vlgraft.data.records import IMAGE_PLACEHOLDER

# Runs before the model's own template. It also flattens content parts to the plain strings that a
# text model's template expects.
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


def with_image_lines(parts: Iterable[str]) -> str:
    """What the lines above do. In Jinja's sandbox they take longer than tokenizing the row."""
    line = f"\n{IMAGE_PLACEHOLDER}"
    return f"{line}\n".join(map(str.strip, parts)).replace(f"\n{line}", line).strip()
