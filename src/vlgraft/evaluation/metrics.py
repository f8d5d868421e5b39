"""The table of metrics: which questions each is about, which sets it suits, and its scores."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from vlgraft.evaluation import overlap, short_answers
from vlgraft.evaluation.choices import chosen_option
from vlgraft.evaluation.measures import Distinct, Measure, Summed, mean_of, ratio
from vlgraft.evaluation.questions import Question
from vlgraft.evaluation.results import Response

LONGEST_SHORT_ANSWER = 3  # Words, in a set's median reference.
# A set of short answers that has this many sentences among them gets both kinds of metric.
SHORTEST_SENTENCE, LEAST_SHARE_OF_SENTENCES = 7, 0.1
GREATEST_LOG = 700  # Its exponential is still finite.


class Answered(NamedTuple):
    question: Question
    text: str
    option_losses: Sequence[float]

    @property
    def pair(self) -> tuple[str, Sequence[str]]:
        return self.text, self.question.pooled_references


Answers = Mapping[int, Answered]


class Metric(NamedTuple):
    measure: Callable[[Answers], Mapping[str, Measure]]
    is_about: Callable[[Question], bool]
    for_long_answers: bool | None = None  # None suits both kinds of set.


def measures(
    questions: Sequence[Question], responses: Sequence[Response], metrics: Sequence[Metric]
) -> dict[str, Measure]:
    found: dict[str, Measure] = {}
    for metric in metrics:
        answers = {
            index: Answered(question, own.text, own.option_losses)
            for index, (question, own) in enumerate(zip(questions, responses, strict=True))
            if own.text is not None and metric.is_about(question)
        }
        found |= metric.measure(answers) if answers else {}
    losses = {index: own.loss for index, own in enumerate(responses) if own.loss is not None}
    if losses:
        per_token = {x: (loss, questions[x].row.num_targets) for x, loss in losses.items()}
        found["loss"] = Summed(per_token)
        found["perplexity"] = Summed(per_token, lambda x: np.exp(ratio(x).clip(max=GREATEST_LOG)))
        if any(each.num_bytes for each in questions):  # It compares models with other tokenizers.
            bits = {x: (loss / math.log(2), questions[x].num_bytes) for x, loss in losses.items()}
            found["bits_per_byte"] = Summed(bits)
    return found


def chosen_metrics(questions: Sequence[Question], named: Sequence[str] | None) -> list[Metric]:
    """Those that are named, or else that suit the set. Exact match comes with any other."""
    asked = [each for each in questions if each.turns]
    if named is not None or not asked:
        return [METRICS[x] for x in dict.fromkeys([*named, "exact_match"])] if named else []
    lengths = {id(each): _reference_length(each) for each in asked}
    is_long = median(lengths.values()) > LONGEST_SHORT_ANSWER
    sentences = {key for key, length in lengths.items() if length >= SHORTEST_SENTENCE}
    is_mixed = not is_long and len(sentences) >= LEAST_SHARE_OF_SENTENCES * len(asked)

    def narrowed(metric: Metric) -> Metric:
        def is_about(question: Question) -> bool:
            is_own = id(question) in sentences if is_mixed else is_long
            return metric.for_long_answers in (None, is_own) and metric.is_about(question)

        return metric._replace(is_about=is_about)

    return list(map(narrowed, METRICS.values()))


def _reference_length(question: Question) -> float:
    return 0 if question.choice else median(map(overlap.length_in_words, question.references))


def _mean(name: str, value: Callable[[Answered], float]) -> Callable[[Answers], dict[str, Summed]]:
    return lambda answers: {name: mean_of({x: value(each) for x, each in answers.items()})}


def _multiple_choice(answers: Answers) -> dict[str, Measure]:
    named, likeliest = {}, {}
    for index, (question, text, losses) in answers.items():
        assert question.choice
        options, right, _ = question.choice
        named[index] = chosen_option(text, options) == right
        likeliest[index] = np.argmin(losses) == right and math.isfinite(losses[right])
    return {"choice_by_letter": mean_of(named), "choice_by_likelihood": mean_of(likeliest)}


def _yes_no(answers: Answers) -> dict[str, Measure]:
    """Yes is the positive class. An empty answer is wrong."""
    pairs = {}
    for index, (question, text, _) in answers.items():
        truth, said = (
            bool(short_answers.as_yes_or_no(question.reference)),
            short_answers.says_yes(text),
        )
        pairs[index] = (not truth if said is None else said), truth
    counts: dict[str, Callable[[bool, bool], tuple[int, int]]] = {
        "yes_no_accuracy": lambda said, truth: (said == truth, 1),
        "yes_no_precision": lambda said, truth: (said and truth, said),
        "yes_no_recall": lambda said, truth: (said and truth, truth),
        "yes_no_f1": lambda said, truth: (2 * (said and truth), said + truth),
    }
    scores = {name: Summed({x: own(*pairs[x]) for x in pairs}) for name, own in counts.items()}
    return {**scores, **_mean("yes_share", lambda x: bool(short_answers.says_yes(x.text)))(answers)}


def _rouge(answers: Answers) -> dict[str, Measure]:
    found = dict(zip(answers, overlap.rouge(each.pair for each in answers.values()), strict=True))
    return {name: mean_of({x: found[x][name] for x in found}) for name in overlap.ROUGES}


def _cider(answers: Answers) -> dict[str, Measure]:
    values = overlap.cider([each.pair for each in answers.values()])
    return {"cider": mean_of(dict(zip(answers, values, strict=True)))}


def _bleu(answers: Answers) -> dict[str, Measure]:
    counts = overlap.bleu_counts([each.pair for each in answers.values()])
    return {"bleu": Summed(dict(zip(answers, counts, strict=True)), overlap.bleu_of)}


def _distinct(answers: Answers) -> dict[str, Measure]:
    words = {index: overlap.words(each.text) for index, each in answers.items()}
    return {f"dist_{n}": Distinct({x: overlap.ngrams(words[x], n) for x in words}) for n in (1, 2)}


def _is_first_asking(question: Question) -> bool:
    return not question.is_repeat


# The first one that is about nearly all of a set's questions gives its headline score.
METRICS = {
    "multiple_choice": Metric(_multiple_choice, lambda question: bool(question.choice)),
    "vqa_accuracy": Metric(
        _mean("vqa_accuracy", lambda x: short_answers.vqa_accuracy(x.text, x.question.references)),
        lambda question: len(question.references) >= short_answers.FEWEST_VQA_REFERENCES,
        False,
    ),
    "yes_no": Metric(_yes_no, lambda x: short_answers.as_yes_or_no(x.reference) is not None),
    "rouge": Metric(_rouge, _is_first_asking, True),
    "cider": Metric(_cider, _is_first_asking, True),
    "bleu": Metric(_bleu, _is_first_asking, True),
    "unigram_f1": Metric(
        _mean("unigram_f1", lambda x: overlap.unigram_f1(*x.pair)), _is_first_asking, True
    ),
    "exact_match": Metric(
        _mean("exact_match", lambda x: short_answers.is_exact_match(x.text, x.question.references)),
        lambda _: True,
    ),
    "distinct": Metric(_distinct, _is_first_asking, True),
}
