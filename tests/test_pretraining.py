"""Text models from scratch: tokenizers, random weights, the loss on all text, and their numbers."""

import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from helpers import base_models, local, new_training, prepared, read, row_encoder, scored
from vlgraft.config.model import NewTokenizer
from vlgraft.config.schema import Settings
from vlgraft.data.reading import SourceReader
from vlgraft.data.rows import IMAGE
from vlgraft.data.split import held_out_subjects
from vlgraft.data.tally import Tally
from vlgraft.data.tokenizing import tokenize
from vlgraft.data.vocabulary import train_tokenizer, write_tokenizer
from vlgraft.errors import UserError
from vlgraft.model.bundle import save_bundle
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle
from vlgraft.snapshot import pinned_tokenizer
from vlgraft.train.parts import graft_for_stage
from vlgraft.train.statistics import chinchilla_loss, size_metrics

CODE = "def gift(x):\n    if x:\n        return 'café ☕'\n    return x\n"
DOCUMENTS = [{"text": CODE * count} for count in (2, 3, 4)]


def text_graft(folder, model, parts=None, words=None, seed=0, family="llama"):
    model |= {"vision": None, "precision": "fp32"}
    settings = Settings(seed=seed, model=model, finetune={"parts": parts})
    models = base_models(folder, family, None, design=settings.model.design.model_dump())
    if words:
        words.save_pretrained(folder / "own")
        models = replace(models, own_tokenizer=local(folder / "own"))
    return graft_for_stage("finetune", settings, models)


def test_chinchilla_estimate():
    assert chinchilla_loss(2.9e8, 1e10) == pytest.approx(2.880, abs=5e-4)


def test_trained_tokenizer_keeps_reserved_tokens_whole_and_any_text_intact():
    settings = NewTokenizer(vocab_size=275, reserved=["if", "    ", "        ", "lambda"])
    words = train_tokenizer(iter([CODE] * 9), settings)
    pieces = [words.decode([each]) for each in words.encode(f"{CODE}lambda")]
    assert len(words) == 275 - ("if" in words.backend_tokenizer.get_vocab(False))  # From `gift`.
    assert [pieces.count(each) for each in settings.reserved] == [1, 2, 1, 1]
    for text in (CODE, "\tunseen 字 \x00 if", "  if  "):
        assert words.decode(words.encode(text)) == text


def test_reserved_token_that_would_not_decode_is_refused():
    with pytest.raises(UserError, match="'été' would not decode"):
        train_tokenizer(iter([CODE]), NewTokenizer(vocab_size=275, reserved=["→", "été"]))


def test_depth_may_change_in_a_config_that_lists_its_layers(tmp_path):
    model = {"from_scratch": True, "config": {"num_hidden_layers": 3}}
    assert len(text_graft(tmp_path, model, family="gemma3").language.model.layers) == 3


def test_tokenizer_never_sees_the_test_split(tmp_path):
    rows = [{"text": f"{letter * 8} " * 50} for letter in "abcdefghij"]
    data = {"finetune": {"source": str(tiny.jsonl(tmp_path / "rows.jsonl", rows))}}
    model = {"vision": None, "from_scratch": True, "train_tokenizer": {"vocab_size": 400}}
    settings = Settings(model=model, data=data | {"holdout": {"fraction": 0.3}})
    reader = SourceReader(settings, tmp_path / "cache")

    def sources(split):
        return [reader.read(split, each) for each in settings.data.sources(split)]

    write_tokenizer(settings, None, sources, tmp_path / "words")
    (source,), words = sources("finetune"), AutoTokenizer.from_pretrained(tmp_path / "words")
    is_test = source.is_about(held_out_subjects([source], settings.data.holdout, 0)).tolist()
    assert [len(words.encode(letter * 8)) == 8 for letter in "abcdefghij"] == is_test
    assert any(is_test)


@pytest.mark.parametrize("name", ["given", "given/tokenizer.json"])
def test_tokenizer_comes_from_a_folder_or_a_file(tmp_path, name):
    (given := tiny.tokenizer("pieces")).save_pretrained(tmp_path / "given")
    model = {"vision": None, "from_scratch": True, "tokenizer": str(tmp_path / name)}
    settings = Settings(model=model)
    write_tokenizer(settings, pinned_tokenizer(settings, tmp_path), None, tmp_path / "words")
    words = AutoTokenizer.from_pretrained(tmp_path / "words")
    assert (words.encode(tiny.CORPUS[0]), words.eos_token) == (given.encode(tiny.CORPUS[0]), "</s>")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_model_from_scratch_learns_exports_and_reports_bits_per_byte(tmp_path, family):
    words = train_tokenizer(iter([CODE]), NewTokenizer(vocab_size=270))
    model = {"from_scratch": True, "config": {"num_hidden_layers": 3}}
    graft = text_graft(tmp_path, model, words=words, family=family)
    first, same, other = (
        each.head.weight
        for each in [graft, *(text_graft(tmp_path, model, None, words, x, family) for x in (0, 1))]
    )
    assert (first.equal(same), first.equal(other), len(first)) == (True, False, 320)
    training = new_training(tmp_path, graft, DOCUMENTS, lr=0.01, budget="9000 tokens")
    size = sum(each.numel() for each in graft.language.parameters())
    sizes, steps = size_metrics(training), list(training.run())
    num_tokens = sum(each.tokens for each in steps)
    assert num_tokens - steps[-1].tokens < 9000 <= num_tokens
    assert sizes == {
        "parameters": size,
        "chinchilla_loss": round(chinchilla_loss(size, num_tokens), 3),
    }
    assert steps[0].loss == pytest.approx(math.log(320), abs=0.2)
    assert steps[-1].loss < steps[0].loss / 2

    save_bundle(graft, tmp_path / "bundle")
    export_bundle(tmp_path / "bundle", tmp_path / "export", local_device())
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    words = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert (exported.config.num_hidden_layers, len(words)) == (3, 270)
    dataset = prepared(tmp_path, graft, [{"text": CODE}], max_length=3)  # Windows split the ☕.
    scores = scored(tmp_path, dataset, Settings())[0]
    ids = torch.tensor([*words.encode(CODE), words.eos_token_id])
    windows = [ids[None, start : start + 4] for start in range(0, len(ids) - 1, 3)]
    nats = sum(exported(x, labels=x).loss.item() * (x.shape[1] - 1) for x in windows)
    num_bytes = len(CODE.encode()) - len(words.decode(ids[:1]))
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / num_bytes, rel=1e-4)


def test_trained_model_takes_a_new_vocabulary_from_its_old_spellings(tmp_path):
    words = train_tokenizer(iter(["redgreen " * 9]), NewTokenizer(vocab_size=264))
    graft = text_graft(tmp_path, {}, ["norms", "embeddings"], words, family="gpt2")
    old = AutoModelForCausalLM.from_pretrained(tmp_path / "language").get_input_embeddings().weight
    (token,), spelling = words.encode("redgreen"), tiny.tokenizer().encode("redgreen")
    torch.testing.assert_close(graft.head.weight[token].cpu(), old[spelling].mean(0))
    list(new_training(tmp_path, graft, DOCUMENTS).run())
    save_bundle(graft, tmp_path / "bundle")
    export_bundle(tmp_path / "bundle", tmp_path / "export", local_device())
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "export").config.vocab_size == 264


def test_unknown_key_of_the_model_config_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no n_layers\. It has .*num_hidden_layers"):
        text_graft(tmp_path, {"from_scratch": True, "config": {"n_layers": 1}})


def test_loss_on_all_text_has_every_token_but_the_first_and_the_images(tmp_path):
    rows = [tiny.row("Is <image> red?", "yes", "Sure?", "no", image="a.png")]
    source, encoder = read(tmp_path, rows).source, row_encoder(tmp_path)
    ((_, row),) = tokenize(
        source, source.catalog.in_sample, encoder, Settings(), Tally(), False, True
    )
    targets = [place for each in row.answers for place in range(each.start, each.end)]
    assert targets == [x for x, token in enumerate(row.sequences[0]) if x and token != IMAGE]
