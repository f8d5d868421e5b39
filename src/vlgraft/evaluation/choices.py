"""Finds a multiple-choice question's options, and the one that an answer names."""

import re
import string
import unicodedata
from typing import NamedTuple

OPTION_LINE = re.compile(r"^[ \t]*\(?(\w)[.):\u3001](?:[ \t]+|(?![\d\s]))(\S.*)", re.MULTILINE)
OPTION_IN_LINE = re.compile(r"\((\w)\) +(.+?)(?=[,;]? +(?:or )?\(\w\) |$)", re.MULTILINE)
LABELS = (string.ascii_uppercase, string.ascii_lowercase, "0123456789", "123456789")
LEAD_IN = re.compile(r"^(?:the )?(?:correct |best )?(?:answer|option|choice)(?: is)?[: ]+", re.I)
LEADING_LABEL = re.compile(r"\(?(\w)(?:\)|[.:,](?![!-~])|\n|$)(.*)", re.DOTALL)
NEXT_IN_A_LIST = re.compile(r"\W*(?:and |or )?(\w)\)?(?:[,.]|$| and | or )")
LISTED_LABEL = re.compile(r"(?:^|\s)\(?(\w)[.)]\s")


class Choice(NamedTuple):
    options: dict[str, str]  # The text of each label.
    right: int
    answers: list[str]  # Each option, written as the reference writes the right one.


def find_choice(question: str, reference: str) -> Choice | None:
    """From the question's text, so that it does not matter whether a column held the options."""
    for pattern in (OPTION_LINE, OPTION_IN_LINE):
        found = pattern.findall(_plain(question))
        # The last list, as the question may hold another before it.
        for start in range(len(found) - 2, max(-1, len(found) - 27), -1):
            labels = "".join(label for label, _ in found[start:])
            if any(each.startswith(labels) for each in LABELS):
                options = {label: text.strip() for label, text in found[start:]}
                right = chosen_option(reference, options)
                if right is not None and not _answers_each_item(reference, options):
                    return Choice(options, right, _written_alike(options, right, _plain(reference)))
    return None


def chosen_option(answer: str, options: dict[str, str]) -> int | None:
    """The one that an answer spells out, or begins by naming. "A cat" and "A, C" name none."""
    answer = LEAD_IN.sub("", _plain(answer).replace("**", ""))
    labels, match = [label.casefold() for label in options], LEADING_LABEL.match(answer)
    named = labels.index(match[1].casefold()) if match and match[1].casefold() in labels else None
    if not match or named is None:
        return _spelt_out(answer, options)
    if not match[2].strip(" ."):
        return named
    if (spelt := _spelt_out(answer, options)) is not None:  # Such as "C. elegans".
        return spelt
    another, has_own_text = NEXT_IN_A_LIST.match(match[2]), _spelt_out(match[2], options) == named
    return None if another and another[1].casefold() in labels and not has_own_text else named


def _spelt_out(answer: str, options: dict[str, str]) -> int | None:
    """Letter case counts only where it tells options apart."""
    for fold in (str, str.casefold):
        texts = [fold(text).rstrip(".") for text in options.values()]
        if texts.count(spelt := fold(answer).strip().rstrip(".")) == 1:
            return texts.index(spelt)
    return None


def _answers_each_item(reference: str, options: dict[str, str]) -> bool:
    """Then the question's list was one of questions."""
    return options.keys() <= set(LISTED_LABEL.findall(_plain(reference)))


def _written_alike(options: dict[str, str], right: int, reference: str) -> list[str]:
    """Otherwise the right option would be the only one in the form that the model has learnt."""
    label, text = list(options.items())[right]
    opening = match[0] if (match := LEAD_IN.match(reference)) else ""
    rest = reference.removeprefix(opening)
    form = re.match(rf"(\W*){label}\b(\W*)({re.escape(text)})?", rest, re.IGNORECASE)
    if not form or _spelt_out(rest, options) == right:
        return [opening + each for each in options.values()]
    before, after, has_text = form.groups()
    written = (f"{before}{x}{after}{own if has_text else ''}" for x, own in options.items())
    return [opening + each.strip() for each in written]


def _plain(text: str) -> str:
    """With full-width letters and punctuation as their usual forms."""
    usual = (unicodedata.normalize("NFKC", x) if "\uff00" < x < "\uff5f" else x for x in text)
    return (text if text.isascii() else "".join(usual).replace("\u3002", ".")).strip()
