"""The Python API and the command, against stock transformers."""

import io
import threading

import pytest
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from typer.testing import CliRunner

import tiny
from helpers import base_models, exported, new_graft, prepared, scored, three_pictures
from vlgraft import Chat, Sampling, UserError
from vlgraft.cli import app
from vlgraft.config.schema import Settings
from vlgraft.console import printable

SHORT = Sampling(max_new_tokens=12)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    three_pictures(folder := tmp_path_factory.mktemp("chat"))
    exported(folder, new_graft(base_models(folder, max_position_embeddings=200)))
    return folder


@pytest.fixture
def chat(folder):
    return Chat(folder / "export")


def command(*arguments, typed=None):
    return CliRunner().invoke(app, ["chat", *map(str, arguments)], input=typed)


def test_conversation_with_several_images_is_that_of_stock_transformers(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder / "export")
    processor = AutoProcessor.from_pretrained(folder / "export", backend="pil")
    chat = Chat(folder / "export", system="Count.")
    messages = [{"role": "system", "content": [{"type": "text", "text": "Count."}]}]
    for prompt, names in (("Is it red?", "ab"), ("Why?", ""), ("And this?", "c")):
        files = [folder / f"{name}.png" for name in names]
        content = [{"type": "image", "path": str(file)} for file in files]
        messages.append({"role": "user", "content": [*content, {"type": "text", "text": prompt}]})
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, add_generation_prompt=True, **options)
        ids = model.generate(**inputs, max_new_tokens=12)[0, inputs.input_ids.shape[1] :]
        expected = processor.decode(ids, skip_special_tokens=True).strip()
        assert chat.ask(prompt, files, SHORT) == expected
        messages.append({"role": "assistant", "content": [{"type": "text", "text": expected}]})


@pytest.mark.parametrize("design", [{}, {"soft_prompts": 2, "pixel_shuffle": 2}])
def test_control_tokens_in_a_prompt_stay_text_as_in_evaluation(tmp_path, design):
    graft = new_graft(base_models(tmp_path, design=design))
    if design:
        graft.add_soft_prompts()
    prompts = {"Is <image> a tag, or <|im_end|>?": None, "Is <image> red <|im_start|>?": "a.png"}
    dataset = prepared(tmp_path, graft, [tiny.row(x, "A", image=prompts[x]) for x in prompts])
    chat = Chat(exported(tmp_path, graft))
    _, found = scored(tmp_path, dataset, Settings(evaluate={"max_new_tokens": 12}))
    for prompt, each in zip(prompts, found, strict=True):
        chat.reset()
        assert chat.ask(prompt, each["images"], SHORT) == each["prediction"]


def test_an_image_may_be_a_path_a_file_or_a_picture_and_is_shown_upright(chat, folder):
    picture, exif = Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 9), Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(path := folder / "turned.png", exif=exif)
    answers = set()
    for image in (picture, path, str(path), Image.open(path), io.BytesIO(path.read_bytes())):
        chat.reset()
        answers.add(chat.ask("What?", [image], SHORT))
    assert len(answers) == 1


def test_each_sampling_option_has_an_effect(chat):
    def answer(**options):
        chat.reset()
        return chat.ask("What?", sampling=Sampling(**{"max_new_tokens": 30} | options))

    greedy, hot = answer(), {"temperature": 2, "seed": 1}
    assert answer(**hot) == answer(**hot) != greedy
    assert answer(**hot | {"seed": 2}) != answer(**hot) != answer(**hot | {"temperature": 0.3})
    assert answer(**hot, top_k=1) == answer(**hot, top_p=1e-6) == greedy
    assert answer(repetition_penalty=5) != greedy
    assert len(answer(max_new_tokens=2)) < len(greedy)
    with pytest.raises(UserError, match="need a temperature"):
        Sampling(top_p=0.5)


def test_answer_comes_in_pieces_and_a_turn_that_is_left_or_fails_is_forgotten(chat, folder):
    num_threads, pieces = threading.active_count(), list(chat.stream("What?"))
    assert len(pieces) > 1
    chat.reset()
    stream = chat.stream("Is it red?")
    next(stream)
    stream.close()
    with pytest.raises(UserError, match="leaves no room"):
        chat.ask("red " * 300)
    with pytest.raises(UserError, match=r"config\.json cannot be read"):
        chat.ask("What?", [folder / "export/config.json"])
    assert (list(chat.stream("What?")), threading.active_count()) == (pieces, num_threads)


def test_command_answers_once_or_converses(chat, folder, monkeypatch):
    first = chat.ask("What?", [folder / "a.png", folder / "b.png"], SHORT)
    second = chat.ask("And/or?", [], SHORT)
    monkeypatch.chdir(folder)
    options = ["--max-new-tokens", 12, "--image", "a.png"]
    assert command("export", *options, "--image", "b.png", "What?").stdout.strip() == printable(
        first
    )
    typed = "/image 'b.png'\nWhat?\n\nAnd/or?\n/reset\n/image a.png\n/image b.png\nWhat?\n/exit\nNo"
    said = command("export", *options, typed=typed).stdout.split()
    assert said == printable(f"{first}\n{second}\n{first}").split()
    for arguments, message in {
        ("What?",): "There is no model in artifacts/export",
        ("猫/狗",): "There is no model in artifacts/export",
        ("my/model",): "There is no model in my/model",
        ("what", "is", "it"): "in quotes",
        ("export", "<image> or <image>", "--image", "a.png"): "2 <image> placeholder(s) but 1",
    }.items():
        result = command(*arguments)
        assert (result.exit_code, message in result.output) == (1, True)


def test_text_model_chats_and_takes_no_image(tmp_path):
    chat = Chat(exported(tmp_path, new_graft(base_models(tmp_path, vision=None))))
    assert chat.ask("What?", sampling=SHORT)
    with pytest.raises(UserError, match="There is no model in artifacts/exprot"):
        Chat("artifacts/exprot")
    with pytest.raises(UserError, match="text model"):
        chat.ask("What?", [Image.new("RGB", (4, 4))])
