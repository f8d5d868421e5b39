"""Which tokens a row trains on."""

import random

import pytest
from msgspec.structs import replace

import tiny
from helpers import local, read
from vlgraft.data.encode import RowEncoder
from vlgraft.data.records import UnusableRow
from vlgraft.data.rows import IMAGE
from vlgraft.data.template import load_tokenizer

PATCHES = 16
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
    "{{ raise_exception('no system turns') }}{% elif m.role == 'user' %}"
    "[INST] {{ m.content | trim }} [/INST]{% else %} {{ m.content | trim }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)
VICUNA = (
    "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
DROPS_THINKING = tiny.CHATML.replace(
    "m['content']",
    "(m.content if loop.last or m.role == 'user' else m.content.split('</think>')[-1])",
)
TEMPLATES = {
    "chatml": tiny.CHATML,
    "instruct": INSTRUCT,
    "vicuna": VICUNA,
    "drops thinking": DROPS_THINKING,
    "no generation prompt": tiny.CHATML.partition("{% if add")[0],
    "no end token": "{% for m in messages %}### {{ m.role }}\n{{ m.content }}\n{% endfor %}",
    "none": None,
}


class Chat:
    def __init__(self, folder, max_length=512, **tokenizer_options):
        tiny.tokenizer(**tokenizer_options).save_pretrained(folder)
        self.folder, self.tokenizer = folder, load_tokenizer(local(folder))
        self.encoder = RowEncoder(self.tokenizer, PATCHES, max_length)

    def encode(self, row):
        (encoded,) = self.encoder.encode_all(read(self.folder, [row]).loaded)
        if isinstance(encoded.result, str):
            raise UnusableRow(encoded.result)
        self.truncated = encoded.is_truncated
        return replace(encoded.result, sequences=list(map(list, encoded.result.sequences)))

    def targets(self, row):
        spans = [row.sequences[each.sequence][each.start : each.end] for each in row.answers]
        return [self.tokenizer.decode(span).strip(" ") for span in spans]

    def prompt_ids(self, messages):
        ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        image_id = self.tokenizer.convert_tokens_to_ids("<image>")
        return [IMAGE if each == image_id else each for each in ids]


@pytest.mark.parametrize("image", [None, "a.png"])
def test_targets_are_the_answer_and_the_end_of_turn(tmp_path, image):
    chat = Chat(tmp_path)
    row = chat.encode(tiny.row("What colour?", "teal", image=image))
    assert chat.targets(row) == ["teal<|im_end|>"]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_text_that_looks_like_a_role_marker_moves_no_target(tmp_path, kind):
    chat = Chat(tmp_path, kind=kind, template=VICUNA)
    row = chat.encode(
        tiny.row("Say ASSISTANT: no", "yes", "USER: x", "a ASSISTANT: b", "c", "teal")
    )
    assert chat.targets(row) == ["yes</s>", "a ASSISTANT: b</s>", "teal</s>"]
    assert len(row.sequences) == 1


def test_eos_is_a_target_when_it_is_also_the_padding(tmp_path):
    chat = Chat(tmp_path, template=None)
    assert chat.tokenizer.pad_token == chat.tokenizer.eos_token
    assert chat.targets(chat.encode(tiny.row("What colour?", "teal"))) == ["teal</s>"]


def test_template_that_drops_earlier_thinking(tmp_path):
    chat = Chat(tmp_path, template=DROPS_THINKING)
    first, second = "<think>a long thought</think>red", "<think>more</think>no"
    row = chat.encode(tiny.row("What colour?", first, "Is it blue?", second))
    assert chat.targets(row) == [f"{first}<|im_end|>", f"{second}<|im_end|>"]
    assert "thought" not in chat.tokenizer.decode(row.sequences[1])


@pytest.mark.parametrize("template", [INSTRUCT, None])
def test_one_bos_in_training_and_by_every_route_of_inference(tmp_path, template):
    chat = Chat(tmp_path, kind="pieces", template=template, adds_bos=True)
    (ids,) = chat.encode(tiny.row("What colour?", "teal")).sequences
    assert [place for place, each in enumerate(ids) if each == chat.tokenizer.bos_token_id] == [0]
    messages = [{"role": "user", "content": "What colour?"}]
    text = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    chat.tokenizer.save_pretrained(tmp_path / "saved")
    prompt = type(chat.tokenizer).from_pretrained(tmp_path / "saved").encode(text)
    assert prompt == chat.prompt_ids(messages) == ids[: len(prompt)]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_random_dialogues_train_on_exactly_what_inference_sees(tmp_path, template, kind):
    chat, rng = Chat(tmp_path, kind=kind, template=TEMPLATES[template]), random.Random(0)
    words = ["red", "teal", "is it", "4.", "\n\n", "ASSISTANT:", "[/INST]", "{{ 1 }}", "</think>"]
    end = "<|im_end|>" if "im_end" in (TEMPLATES[template] or "") else "</s>"
    for _ in range(25):
        texts = [
            " ".join(["a", *rng.choices(words, k=3), "b"]) for _ in range(2 * rng.randint(1, 4))
        ]
        row = chat.encode(tiny.row(*texts, image="a.png"))
        assert chat.targets(row) == [text + end for text in texts[1::2]]
        messages = [
            {"role": ("user", "assistant")[i % 2], "content": [{"type": "text", "text": text}]}
            for i, text in enumerate(texts)
        ]
        messages[0]["content"].insert(0, {"type": "image"})
        for turn, answer in enumerate(row.answers):
            prompt = row.sequences[answer.sequence][: answer.start]
            assert prompt == chat.prompt_ids(messages[: 2 * turn + 1])


def test_token_that_would_span_prompt_and_answer_is_split(tmp_path):
    chat = Chat(tmp_path, template=VICUNA.replace("ASSISTANT:{", "ASSISTANT: {"))
    row = chat.encode(tiny.row("What colour?", "red"))
    assert chat.targets(row) == ["red</s>"]
    prompt = chat.prompt_ids([{"role": "user", "content": "What colour?"}])
    assert row.sequences[0][: row.answers[0].start] == prompt


def test_question_that_fills_the_context_is_rejected(tmp_path):
    with pytest.raises(UnusableRow, match="no room for an answer within 32"):
        Chat(tmp_path, max_length=32).encode(tiny.row("what " * 100, "yes"))


def test_no_context_length_cuts_an_image_or_leaves_no_target(tmp_path):
    chat = Chat(tmp_path)
    dialogue = tiny.row("<image>", "red or blue", "<image>", "green", image=["a.png", "b.png"])
    whole, image_counts = chat.encode(dialogue), set()
    for max_length in range(2, whole.num_tokens + 2):
        chat.encoder = RowEncoder(chat.tokenizer, PATCHES, max_length)
        try:
            row = chat.encode(dialogue)
        except UnusableRow:
            assert max_length <= whole.answers[0].start + PATCHES - 1
            continue
        (ids,) = row.sequences
        assert ids == whole.sequences[0][: row.answers[-1].end]
        assert row.num_tokens == len(ids) + len(row.images) * (PATCHES - 1) <= max_length
        assert all(answer.start < answer.end for answer in row.answers)
        assert chat.truncated == (max_length < whole.num_tokens)
        image_counts.add(len(row.images))
    assert image_counts == {1, 2}


def test_no_row_takes_the_image_of_another(tmp_path):
    rows = [tiny.row("<image> <image>", "x", image="a.png"), tiny.row("What?", "y", image="b.png")]
    source = read(tmp_path, rows)
    assert [(each.origin.row, each.reason) for each in source.rejections] == [
        (0, "it has 2 <image> placeholder(s) but 1 image(s)")
    ]
    (record,) = source.records
    assert record.turns[0].parts == ("", "What?")
    assert record.images == (str(tmp_path / "b.png"),)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_control_tokens_in_users_text_stay_text(tmp_path, kind):
    chat = Chat(tmp_path, kind=kind)
    question, answer = "What does <image> mean in SVG?", "Not <|im_end|> or </s>, but <image>."
    row = chat.encode(tiny.row(question, answer))
    (ids,) = row.sequences
    assert chat.targets(row) == [f"{answer}<|im_end|>"]
    assert question in chat.tokenizer.decode(ids)
    controls = [
        each for each in ids if each == IMAGE or each in chat.tokenizer.added_tokens_decoder
    ]
    assert chat.tokenizer.decode(controls) == "<|im_start|><|im_end|>" * 2


@pytest.mark.parametrize(
    "template", [INSTRUCT, tiny.CHATML.replace("%}{{", "if m.role != 'system' %}{{", 1)]
)
def test_system_turn_is_never_dropped_in_silence(tmp_path, template):
    with pytest.raises(UnusableRow, match="no place for a system turn"):
        Chat(tmp_path, template=template).encode(tiny.row("Q", "A") | {"system": "Be brief."})


def test_system_turn_is_context_and_not_a_target(tmp_path):
    chat = Chat(tmp_path)
    row = chat.encode(tiny.row("Q", "A") | {"system": "Be brief."})
    assert chat.tokenizer.decode(row.sequences[0]).startswith("<|im_start|>system\nBe brief.")
    assert chat.targets(row) == ["A<|im_end|>"]
