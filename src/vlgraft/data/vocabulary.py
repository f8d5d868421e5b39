"""Makes the tokenizer that takes the place of the language model's: a given one, or a new BPE."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from vlgraft.config.model import NewTokenizer
from vlgraft.config.pretrained import Pretrained
from vlgraft.config.schema import Settings
from vlgraft.data.records import Dialogue, Passage
from vlgraft.data.source import Source
from vlgraft.data.split import held_out_subjects
from vlgraft.data.template import load_stock_tokenizer
from vlgraft.errors import UserError, first_line

END = "<|endoftext|>"
USUAL_ENDS = (END, "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
MOST_CHARACTERS = 10**9  # A larger corpus is sampled. The merges have long settled by then.


def write_tokenizer(
    settings: Settings,
    given: Pretrained | None,
    read: Callable[[str], Sequence[Source]],
    folder: Path,
) -> None:
    if not given:
        tokenizer = train_tokenizer(_training_texts(settings, read), settings.model.train_tokenizer)
    elif Path(given.source).is_file():
        tokenizer = _from_file(given.source)
    else:
        tokenizer = load_stock_tokenizer(given)
    tokenizer.save_pretrained(folder)


def train_tokenizer(texts: Iterator[str], settings: NewTokenizer) -> Any:
    """Byte-level, so that any text can be written and comes back unchanged."""
    reserved = list(dict.fromkeys(settings.reserved))
    num_learned = (settings.vocab_size or 0) - len(reserved)
    if num_learned <= 256:
        raise UserError(f"model.train_tokenizer.vocab_size should pass {256 + len(reserved)}.")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    # A keyword counts only as a whole word: `if` must not be cut out of `gift`.
    tokens = [AddedToken(x, single_word=bool(re.fullmatch(r"\w+", x))) for x in reserved]
    if tokens:  # No merge should be spent on them.
        longest_first = sorted(tokens, key=lambda each: -len(each.content))
        patterns = (rf"\b{x}\b" if x.single_word else re.escape(x.content) for x in longest_first)
        texts = chain.from_iterable(map(re.compile("|".join(patterns)).split, texts))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=num_learned, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    backend.add_tokens(tokens)
    for text in reserved:  # The decoder takes letters such as é for the bytes that they stand for.
        if backend.decode(backend.encode(text).ids) != text:
            raise UserError(
                f"model.train_tokenizer: {text!r} would not decode, so it cannot be reserved."
            )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)


def _from_file(path: str) -> Any:
    try:
        backend = Tokenizer.from_file(path)
    except Exception as error:  # The library has no class of its own for these.
        raise UserError(f"model.tokenizer: {path} is no tokenizer: {first_line(error)}") from None
    end = next((each for each in USUAL_ENDS if backend.token_to_id(each) is not None), END)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)


def _training_texts(settings: Settings, read: Callable[[str], Sequence[Source]]) -> Iterator[str]:
    """Never those of the test split, and in a seeded order."""
    held_out = np.array([], bytes)
    if not settings.data.sources("test"):
        held_out = held_out_subjects(read("finetune"), settings.data.holdout, settings.seed)
    chunks = [
        (source, selection)
        for source in (*read("pretrain"), *read("finetune"))
        for selection in source.selections(source.catalog.in_sample & ~source.is_about(held_out))
    ]
    size = 0
    for index in np.random.default_rng(settings.seed).permutation(len(chunks)):
        source, selection = chunks[index]
        for record, _ in source.load(selection):
            texts = [record.text] if isinstance(record, Passage) else []
            if isinstance(record, Dialogue):
                texts = [part for turn in record.turns for part in turn.parts]
            size += sum(map(len, texts))
            yield from texts
        if size > MOST_CHARACTERS:
            break
    if not size:
        raise UserError("model.train_tokenizer needs text, and the training sources have none.")
