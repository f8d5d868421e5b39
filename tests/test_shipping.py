"""An export in the hands of stock tools: the card's snippet, PEFT, `pipeline` and `serve`."""

import base64
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, pipeline

from helpers import base_models, exported, new_graft, three_pictures
from servers import free_port
from vlgraft import Chat, Sampling
from vlgraft.config.schema import Settings
from vlgraft.evaluation.card import model_card
from vlgraft.evaluation.results import Results
from vlgraft.serving import serving_targets
from workspaces import wait_for

QUESTION = {"type": "text", "text": "What colour is it?"}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    three_pictures(folder := tmp_path_factory.mktemp("shipped"))
    graft = new_graft(base_models(folder))
    chat = Chat(exported(folder, graft))
    return folder, graft, chat.ask(QUESTION["text"], [folder / "a.png"], Sampling(8))


@pytest.mark.parametrize("options", [{}, {"vision": None}, {"design": {"pixel_shuffle": 2}}])
def test_snippet_in_the_card_runs(tmp_path, monkeypatch, options):
    models = base_models(tmp_path, **options)
    folder, printed = exported(tmp_path, new_graft(models)), []
    card = model_card(Settings(), models, Results({}), {}, serving_targets(models))
    (snippet,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    three_pictures(tmp_path)
    shutil.copy(tmp_path / "a.png", tmp_path / "image.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    exec(snippet.replace("path/to/this/folder", str(folder)), {"print": printed.append})
    question = ("Describe the image.", ["image.png"]) if models.vision else ("Hello.",)
    assert [each.strip() for each in printed] == [Chat(folder).ask(*question)]


def test_no_file_of_the_export_names_a_folder_of_this_machine(shipped):
    folder, _, _ = shipped
    assert [x.name for x in folder.glob("export/*") if str(folder).encode() in x.read_bytes()] == []


def test_unmerged_adapter_loads_with_stock_peft(shipped):
    folder, graft, _ = shipped
    base, ids = AutoModelForCausalLM.from_pretrained(folder / "language"), torch.arange(9)[None]
    before, expected = base(ids).logits, graft.language.cpu()(ids).logits
    found = PeftModel.from_pretrained(base, folder / "bundle/adapter")(ids).logits
    torch.testing.assert_close(found, expected[..., : found.shape[-1]])
    assert not torch.allclose(found, before, atol=0.01)


def test_pipeline_gives_the_same_answer(shipped):
    folder, _, expected = shipped
    content = [{"type": "image", "path": str(folder / "a.png")}, QUESTION]
    ask = pipeline("image-text-to-text", model=str(folder / "export"))
    (found,) = ask(text=[{"role": "user", "content": content}], max_new_tokens=8)
    assert found["generated_text"][-1]["content"].strip() == expected


def test_transformers_serve_gives_the_same_answer(shipped):
    (folder, _, expected), port = shipped, free_port()
    address, model = f"http://127.0.0.1:{port}", str(folder / "export")
    command = [Path(sys.executable).with_name("transformers"), "serve", model]
    server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)])

    def is_up():
        assert server.poll() is None
        try:
            return requests.get(f"{address}/health", timeout=5).ok
        except requests.ConnectionError:
            return False

    url = f"data:image/png;base64,{base64.b64encode((folder / 'a.png').read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, QUESTION]
    request = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 8}
    try:
        wait_for(is_up)
        reply = requests.post(f"{address}/v1/chat/completions", json=request, timeout=120).json()
    finally:
        server.kill()
        server.wait()
    assert reply["choices"][0]["message"]["content"].strip() == expected


@pytest.mark.parametrize(
    "options, answers",
    [
        ({"vision": "clip"}, ["yes", "yes", "untested"]),
        ({"vision": None}, ["yes", "yes", "untested"]),
        ({"vision": "dinov2"}, ["yes", "yes", "no"]),
        ({"design": {"soft_prompts": 1}}, ["yes", "no", "no"]),
    ],
)
def test_serving_targets_follow_from_the_configs(tmp_path, options, answers):
    targets = serving_targets(base_models(tmp_path, **options))
    assert [re.match(r"\w+", each)[0] for each in targets.values()] == answers
