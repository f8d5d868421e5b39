"""Looking words up must give exactly the tokenizer's ids."""

import inspect
import random
from array import array

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from vlgraft.data import words

CONTROLS = ["<|end|>", "<s>"]
PIECES = [*"   \n\n\t.,?!:;'\"-", *CONTROLS, "<|", "\u00a0", "\u3000", "é", "e\u0301", "▁", "\r\n"]
PIECES += ["the", "if", "x", "Self", "'s", "123", "4567", "中文", "мир", "😀", "> </", "self.x"]
SPLIT = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def texts(rng, count):
    return ["".join(rng.choices(PIECES, k=rng.randint(0, 30))) for _ in range(count)]


def trained(kind):
    backend = Tokenizer(models.BPE(unk_token="<unk>", ignore_merges=kind == "llama 3"))
    backend.decoder = decoders.Metaspace(prepend_scheme="never")
    if kind in ("gpt-2", "llama 3", "stripping"):
        own = [pre.Split(Regex(SPLIT), "isolated")] if kind == "llama 3" else []
        bytes_ = pre.ByteLevel(add_prefix_space=False, use_regex=not own)
        backend.pre_tokenizer, backend.decoder = pre.Sequence([*own, bytes_]), decoders.ByteLevel()
        backend.normalizer = normalizers.NFC()
    elif kind == "old llama":  # With no pre-tokenizer, it learns tokens that span spaces.
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre.Metaspace(prepend_scheme="first")
    corpus = [*inspect.getsource(random).splitlines(), *texts(random.Random(1), 500)]
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator(corpus, trainer)
    options = {"special": True, "normalized": False, "rstrip": kind == "stripping"}
    backend.add_special_tokens([AddedToken(each, **options) for each in CONTROLS])
    backend.add_tokens(["if x"])
    return backend


@pytest.mark.parametrize("kind", ["gpt-2", "llama 3", "mistral", "old llama", "stripping"])
def test_random_texts_get_the_ids_of_the_tokenizer(kind, monkeypatch):
    monkeypatch.setattr(words, "MOST_WORDS", 300)
    backend, rng = trained(kind), random.Random(0)

    def slow(batch):
        return [array("i", backend.encode(text).ids).tobytes() for text in batch]

    quick = words.by_words(slow, backend, CONTROLS)
    if kind != "old llama":  # There, whether words can be cut depends on what it has learnt.
        assert (quick is slow) == (kind == "stripping")
    for _ in range(20):
        batch = texts(rng, 100)
        assert quick(batch) == slow(batch)
