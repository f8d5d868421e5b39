"""From the responses to one test set to its scores, its verdict and its list of predictions."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from vlgraft.config.evaluation import Scoring
from vlgraft.data.formats.columns import plain_name
from vlgraft.evaluation.measures import Measure, Summed, is_above
from vlgraft.evaluation.metrics import METRICS, chosen_metrics, measures
from vlgraft.evaluation.questions import Question
from vlgraft.evaluation.results import BLANK, MODEL, SHUFFLED, Response, Scores, SetResult, spoken

MOST_LABELS = 50  # In a breakdown. The rarer ones are scored together.
OTHER_LABELS, NO_LABEL = "(all others)", "(none)"
HEADLINE_COVERAGE = 0.9
FEWEST_IMAGES_TO_JUDGE = 10


class Grading:
    def __init__(
        self,
        questions: Sequence[Question],
        responses: Mapping[str, Sequence[Response]],
        scoring: Scoring,
    ) -> None:
        self._questions, self._responses, self._scoring = questions, responses, scoring
        self._units = [each.unit for each in questions]
        self._asked = [index for index, each in enumerate(questions) if each.turns]
        metrics = chosen_metrics(questions, scoring.metrics)
        self._measures = {x: measures(questions, own, metrics) for x, own in responses.items()}
        # Loss always qualifies.
        wanted = {index for index in self._asked if not questions[index].is_repeat}
        self._headline_name, self._headline = next(
            (name, each)
            for name, each in self._measures[MODEL].items()
            if isinstance(each, Summed)
            and len(wanted & each.counts.keys()) >= HEADLINE_COVERAGE * len(wanted)
        )

    def result(self, limit: int, num_soft_prompts: int) -> SetResult:
        everything = range(len(self._questions))
        scores = {x: self._scores(own, everything) for x, own in self._measures.items() if own}
        images = {image.digest for each in self._questions for image in each.row.images}
        result = SetResult(len(self._asked), len(images), self._headline_name, scores)
        result.breakdowns = {column: self._breakdown(column) for column in self._scoring.by}
        if control := next((each for each in (SHUFFLED, BLANK) if each in scores), None):
            self._give_verdict(result, control)
        result.remarks += self._caveats(limit)
        chosen = Counter(self._responses[MODEL][index].soft_prompt for index in self._asked)
        for number in range(num_soft_prompts * bool(self._asked)):
            result.soft_prompt_shares.append(chosen[number] / len(self._asked))
        return result

    def predictions(self) -> list[dict[str, Any]]:
        lines = []
        for index in self._asked:
            question, own = self._questions[index], self._responses[MODEL][index]
            line = {
                "row": question.origin.index,
                "images": [image.path for image in question.row.images],
                "question": question.text,
                "reference": question.reference,
                "references": question.references,
            }
            for subject, responses in self._responses.items():
                name = "prediction" if subject == MODEL else f"prediction_{subject}"
                line[name] = responses[index].text
            line["score"] = None if self._headline_name == "loss" else self._headline.of(index)
            line["loss"] = (own.loss or 0) / question.row.num_targets
            if question.choice and own.option_losses:
                losses = zip(own.option_losses, question.choice.options, strict=True)
                line["likeliest_option"] = min(losses)[1]
            if own.soft_prompt is not None:
                line["soft_prompt"] = own.soft_prompt
            if self._scoring.by:
                line["columns"] = {each: _label(question, each) for each in self._scoring.by}
            lines.append(line)
        return lines

    def _scores(self, own: Mapping[str, Measure], indices: Sequence[int]) -> Scores:
        scores = {name: measure.score(indices, self._units) for name, measure in own.items()}
        return {name: score for name, score in scores.items() if score}

    def _breakdown(self, column: str) -> dict[str, Scores]:
        labels = [_label(each, column) for each in self._questions]
        common = dict(Counter(labels).most_common(MOST_LABELS))
        groups: dict[str, list[int]] = defaultdict(list, {label: [] for label in common})
        for index, label in enumerate(labels):
            groups[label if label in common else OTHER_LABELS].append(index)
        return {label: self._scores(self._measures[MODEL], own) for label, own in groups.items()}

    def _give_verdict(self, result: SetResult, control: str) -> None:
        def is_better(name: str) -> bool:
            pair: Any = [self._measures[subject][name] for subject in (MODEL, control)]
            first, second = reversed(pair) if name == "loss" else pair
            return is_above(first, second, self._units)

        name, wrong = result.headline, "another" if control == SHUFFLED else "a blank one"
        own, other = (result.scores[subject][name] for subject in (MODEL, control))
        numbers = f"{spoken(name)} is {own} with the right image and {other} with {wrong}"
        if len({each.unit for each in self._questions if each.row.images}) < FEWEST_IMAGES_TO_JUDGE:
            verdict = f"There are too few images to tell whether the model uses them: {numbers}."
        elif is_better(name):
            verdict = f"The model uses the image: {numbers}."
        elif is_better("loss"):
            verdict = (
                f"The model's answers do not show that it uses the image: {numbers}, which is "
                "no clear gain. Only its loss gains from the right image."
            )
        else:
            result.ignores_image = True
            verdict = (
                f"The model IGNORES THE IMAGE, as far as this set can tell: {numbers}, which is "
                "no clear gain."
            )
        result.remarks.append(verdict)

    def _caveats(self, limit: int) -> list[str]:
        asked = [self._questions[index] for index in self._asked]
        caveats = [
            f"{name} applies to none of these questions."
            for name in self._scoring.metrics or ()
            if not any(map(METRICS[name].is_about, asked))
        ]
        with_options = (x for x in asked if {"choices", "options"} & dict(x.origin.columns).keys())
        if num_unclear := sum(not each.choice for each in with_options):
            caveats.append(f"{num_unclear:,} reference(s) do not name one of their row's choices.")
        if limit and (num_long := sum(each.row.num_targets - 1 > limit for each in asked)):
            caveats.append(f"{num_long:,} reference(s) exceed evaluate.max_new_tokens ({limit}).")
        return caveats


def _label(question: Question, column: str) -> str:
    return dict(question.origin.columns).get(plain_name(column), NO_LABEL)
