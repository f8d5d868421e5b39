"""Whether a short answer is right."""

import re
from collections.abc import Sequence

FEWEST_VQA_REFERENCES = 4  # With fewer, no answer could earn full marks.
PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
AS_FIGURES = {word: str(value) for value, word in enumerate(NUMBERS)} | {"none": "0"}
ARTICLES = ("a", "an", "the")
CONTRACTION = re.compile(
    r"(?<=n)'(?=t\b)|'(?=(?:ve|re|ll|d|m|clock|am|all)\b)"
    r"|\b(he|how|that|there|what|when|where|who|why)'(?=s\b)"
)


def is_exact_match(prediction: str, references: Sequence[str]) -> bool:
    """Letter case and surrounding white space aside."""
    return prediction.strip().casefold() in {each.strip().casefold() for each in references}


def vqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """As in VQA v2: a third for each match, up to 1, averaged over leaving each reference out."""
    answer = vqa_normalised(prediction)
    matches = [bool(prediction.strip()) and vqa_normalised(x) == answer for x in references]
    return sum(min(1, (sum(matches) - left_out) / 3) for left_out in matches) / len(matches)


def vqa_normalised(text: str) -> str:
    original = text = " ".join(text.lower().split())
    has_thousands = re.search(r"\d,\d", text)
    for mark in (each for each in PUNCTUATION if each in original):
        is_loose = has_thousands or f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if is_loose else " ")
    text = CONTRACTION.sub(r"\1", re.sub(r"\.(?!\d)", "", text))
    return " ".join(AS_FIGURES.get(word, word) for word in text.split() if word not in ARTICLES)


def as_yes_or_no(reference: str) -> bool | None:
    return {"yes": True, "no": False}.get(reference.strip().rstrip(".!").casefold())


def says_yes(prediction: str) -> bool | None:
    """As POPE reads it: yes, unless its first sentence has "no" or "not". None if it is empty."""
    if not prediction.strip():
        return None
    return {"no", "not"}.isdisjoint(re.findall(r"\w+", prediction.partition(".")[0].casefold()))
