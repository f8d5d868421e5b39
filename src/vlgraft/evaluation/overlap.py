"""How many words a longer answer shares with its references."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from types import SimpleNamespace

import numpy as np

ROUGES = {"rouge_l": "rougeL", "rouge_1": "rouge1", "rouge_2": "rouge2"}
# Thai, Lao, kana and Han put no spaces between words, so each character counts as one.
UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
LONGEST_NGRAM = 4
CIDER_SIGMA = 6


def words(text: str) -> list[str]:
    """In any script. The `rouge-score` package's own rule keeps only a to z and 0 to 9."""
    text = UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFC", text).lower())
    return "".join([x if unicodedata.category(x)[0] in "LMN" else " " for x in text]).split()


def length_in_words(text: str) -> float:
    """A word has about two Han characters, or four of the other scripts that use no spaces."""
    return sum(1 if not UNSPACED.match(x) else 0.5 if x >= "\u3400" else 0.25 for x in words(text))


def ngrams(tokens: Sequence[str], size: int) -> list[tuple[str, ...]]:
    return list(zip(*(tokens[start:] for start in range(size)), strict=False))


def unigram_f1(prediction: str, references: Sequence[str]) -> float:
    """Against the best reference, and without articles, as in SQuAD and ConvAI2."""
    own, *others = (
        Counter(word for word in words(text) if word not in ("a", "an", "the"))
        for text in (prediction, *references)
    )
    return max(2 * (own & each).total() / max(1, own.total() + each.total()) for each in others)


def rouge(pairs: Iterable[tuple[str, Sequence[str]]]) -> list[dict[str, float]]:
    """F-measures against the best reference, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(list(ROUGES.values()), tokenizer=SimpleNamespace(tokenize=words))
    found = (scorer.score_multi(references, prediction) for prediction, references in pairs)
    return [{name: each[theirs].fmeasure for name, theirs in ROUGES.items()} for each in found]


def bleu_counts(pairs: Sequence[tuple[str, Sequence[str]]]) -> list[list[int]]:
    from sacrebleu import BLEU

    is_unspaced = 2 * sum(bool(UNSPACED.search(each[0])) for _, each in pairs) > len(pairs)
    bleu = BLEU(tokenize="char" if is_unspaced else "13a", effective_order=True)
    found = (bleu.sentence_score(*pair) for pair in pairs)
    return [[*each.counts, *each.totals, each.sys_len, each.ref_len] for each in found]


def bleu_of(sums: np.ndarray) -> np.ndarray:
    """Corpus BLEU from 0 to 1, for each row of summed `bleu_counts`."""
    from sacrebleu import BLEU

    scores = [
        BLEU.compute_bleu(each[:4], each[4:8], each[8], each[9], "exp").score / 100
        for each in sums.reshape(-1, sums.shape[-1]).astype(int).tolist()
    ]
    return np.reshape(scores, sums.shape[:-1])


def cider(pairs: Sequence[tuple[str, Sequence[str]]]) -> list[float]:
    """CIDEr-D as COCO reports it, from 0 to 10. An n-gram's rarity is that among these pairs."""
    sizes = range(1, LONGEST_NGRAM + 1)
    texts = [[words(text) for text in (own, *references)] for own, references in pairs]
    frequency: Counter[tuple[str, ...]] = Counter()
    for _, *references in texts:
        frequency.update({x for each in references for size in sizes for x in ngrams(each, size)})

    def weights(tokens: list[str], size: int) -> dict[tuple[str, ...], float]:
        counts = Counter(ngrams(tokens, size)).items()
        return {x: count * math.log(len(pairs) / max(1, frequency[x])) for x, count in counts}

    def similarity(own: list[str], reference: list[str], size: int) -> float:
        ours, theirs = weights(own, size), weights(reference, size)
        shared = sum(min(ours[x], theirs[x]) * theirs[x] for x in ours if x in theirs)
        norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
        gap = max(0, len(own) - 1) - max(0, len(reference) - 1)
        return shared / norms * math.exp(-(gap**2) / (2 * CIDER_SIGMA**2)) if norms else 0

    return [
        10 * float(np.mean([similarity(own, each, size) for each in references for size in sizes]))
        for own, *references in texts
    ]
