"""Each metric against a reference library or a worked example, and intervals against SciPy's."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import sacrebleu
from lmms_eval.tasks._task_utils.vqa_eval_metric import EvalAIAnswerProcessor
from pycocoevalcap.cider.cider import Cider
from rouge_score.rouge_scorer import RougeScorer
from scipy.stats import bootstrap
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

import tiny
from helpers import base_models, new_graft, prepared, read
from vlgraft.config.evaluation import Scoring
from vlgraft.evaluation.choices import chosen_option, find_choice
from vlgraft.evaluation.grading import Grading
from vlgraft.evaluation.measures import mean_of
from vlgraft.evaluation.overlap import words
from vlgraft.evaluation.questions import read_questions
from vlgraft.evaluation.results import Response
from vlgraft.evaluation.short_answers import is_exact_match, vqa_accuracy, vqa_normalised

OPTIONS = {"A": "a cat", "B": "Dog", "C": "B vitamins"}


@pytest.fixture(scope="module")
def questions_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    graft = new_graft(base_models(folder), lora=False)
    for number in range(40):
        tiny.picture(folder / f"{number}.png", number)
    return lambda rows: read_questions(prepared(folder, graft, rows), graft.tokenizer)


def graded(questions, texts, control=None, **scoring):
    """A text may come with a loss, and with its options' losses."""

    def responses(own):
        return [Response(*x) if isinstance(x, tuple) else Response(1.0, x) for x in own]

    subjects = {"model": responses(texts)}
    subjects |= {"shuffled_images": responses(control)} if control else {}
    return Grading(questions, subjects, Scoring(**scoring)).result(256, 0)


def values(result):
    return {name: score.value for name, score in result.scores["model"].items()}


def asked(answers, **columns):
    row = {"question": "What?"} | columns
    return [row | {"answer": x, "image": f"{n}.png"} for n, x in enumerate(answers)]


def test_exact_match_forgives_only_case_and_surrounding_space():
    pairs = [(" Teal\n", ["teal"]), ("teal blue", ["teal"]), ("", ["A"]), ("3.0", ["3"])]
    assert [is_exact_match(*pair) for pair in pairs] == [True, False, False, False]


def test_loss_perplexity_and_bits_per_byte_are_pooled_over_tokens(questions_of):
    questions = questions_of(asked(["red", "é"]))
    num_tokens = sum(each.row.num_targets for each in questions)
    scores = values(graded(questions, [(2.0, ""), (4.0, "")]))
    assert (num_tokens, scores["loss"]) == (6, 1)  # r, ed and two bytes, each with its end token.
    assert scores["perplexity"] == pytest.approx(math.e)
    assert scores["bits_per_byte"] == pytest.approx(6 / math.log(2) / 5)


@pytest.mark.parametrize("count, accuracy", [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_of_so_many_matches_among_ten(questions_of, count, accuracy):
    row = {"question": "How many?", "answers": ["2 dogs"] * count + ["cats"] * (10 - count)}
    result = graded(questions_of([row]), ["The two Dogs."])
    assert (result.headline, values(result)["vqa_accuracy"]) == (
        "vqa_accuracy",
        pytest.approx(accuracy),
    )


def test_vqa_normalises_as_the_challenge_does():
    rng, theirs = random.Random(0), EvalAIAnswerProcessor()
    pieces = "A the Two none 1,000 3.5 red. t-shirt (left) yes! a/b dont don't isn't isnt".split()  # noqa: SIM905
    texts = [" ".join(rng.choices(pieces, k=rng.randint(1, 2))) for _ in range(150)]
    for first in texts:
        for second in texts:
            is_same = vqa_normalised(first) == vqa_normalised(second)
            assert is_same == (theirs(first) == theirs(second)), (first, second)
    assert vqa_accuracy("", ["a", "the", "a", "a"]) == 0


@pytest.mark.parametrize(
    "answer, option",
    [
        *(("A", 0), ("b.", 1), ("(C)", 2), ("B) Dog", 1), ("**B**", 1), ("The answer is B.", 1)),
        *(("dog", 1), ("A cat", 0), ("B vitamins", 2), ("C\nbecause", 2)),
        *(("B\u3002", 1), ("A. a cat", 0), ("A, C", None), ("A, and B", None)),
        *(("", None), (" ", None), ("A dog", None), ("D", None), ("A or B", None), ("Both", None)),
    ],
)
def test_an_answer_names_an_option_or_none(answer, option):
    assert chosen_option(answer, OPTIONS) == option


@pytest.mark.parametrize(
    "question, reference, answers",
    [
        ("Which?\nA. Bat\nB. Wren\nAnswer with a letter.", "B", ["A", "B"]),
        ("Which?\nA. Bat\nB. Wren", "Wren", ["Bat", "Wren"]),
        ("Which?\nA. Bat\nB. Wren", "B. Wren", ["A. Bat", "B. Wren"]),
        ("Which?\nA. Bat\nB. Wren", "The answer is A.", ["The answer is A.", "The answer is B."]),
        ("1. Look\n2. Think\nWhich: (a) Bat, (b) Wren", "(b)", ["(a)", "(b)"]),
        ("Which?\nA.猫\nB.狗", "B", ["A", "B"]),
        ("Both:\n1. Colour?\n2. How many?", "1. It is red\n2. There are three", None),
        ("Which?\nA. Bat\nB. Wren\nC. Owl", "B, C", None),
        ("Steps:\n1. Look\n2. Think\nWhat next?", "Act", None),
    ],
)
def test_options_are_found_in_the_question_and_written_as_the_reference_is(
    question, reference, answers
):
    choice = find_choice(question, reference)
    assert (choice and choice.answers) == answers


@pytest.mark.parametrize(
    "columns", [{"choices": ["Bat", "Wren"]}, {"A": "Bat", "B": "Wren", "C": ""}]
)
def test_multiple_choice_by_letter_and_by_likelihood(questions_of, columns):
    responses = [(1, "", [1, 2]), (1, "A. Bat", [2, 1]), (1, "wren", [2, 1]), (1, "A", [3, 2])]
    scores = values(graded(questions_of(asked("AABB", **columns)), responses))
    assert (scores["choice_by_letter"], scores["choice_by_likelihood"]) == (0.5, 0.75)


def test_reference_that_is_an_option_names_that_one():
    assert find_choice("Worm?\nA. C. elegans\nB. E. coli\nC. B. subtilis", "C. elegans").right == 0
    assert find_choice("Recessive?\nA. FF\nB. Ff\nC. ff", "ff").right == 2


def test_short_answers_and_sentences_in_one_set_each_get_their_own_metrics(questions_of):
    sentences = [f"there is a red square in the picture {n}" for n in range(5)]
    rows = [
        {"question": "Colour?", "answers": ["オレンジ"] * 10, "image": f"{n}.png"} for n in range(3)
    ]
    rows.append({"question": "What?", "answers": sentences})
    scores = graded(questions_of(rows), ["オレンジ", "オムレツ", "", sentences[0]]).scores["model"]
    found = {name: (scores[name].count, scores[name].value) for name in ("vqa_accuracy", "rouge_l")}
    assert found == {"vqa_accuracy": (3, pytest.approx(1 / 3)), "rouge_l": (1, 1)}


@pytest.mark.parametrize("sample", [{"limit": 4}, {"fraction": 0.1}])
def test_sample_of_a_test_set_keeps_all_the_captions_of_an_image(tmp_path, sample):
    for number in range(10):
        tiny.picture(tmp_path / f"{number}.png", number)
    rows = [{"image": f"{n % 10}.png", "caption": f"Number {n}"} for n in range(40)]
    counts = Counter(each.images for each in read(tmp_path, rows, stage="test", **sample).records)
    assert (1 < len(counts) <= 4, set(counts.values())) == (True, {4})
    assert len(read(tmp_path, rows, **sample).records) == 4


def test_yes_and_no_are_scored_as_scikit_learn_scores_them(questions_of):
    rng = random.Random(0)
    texts = {"Yes": 1, "yes, there is. Not two": 1, "A dog": 1, "No.": 0, "There is not one": 0}
    truths, said = rng.choices([0, 1], k=40), rng.choices(list(texts), k=40)
    questions = questions_of(asked([("no", "Yes.")[each] for each in truths]))
    scores, guesses = values(graded(questions, said)), [texts[each] for each in said]
    expected = precision_recall_fscore_support(truths, guesses, average="binary")[:3]
    assert [scores[f"yes_no_{x}"] for x in ("precision", "recall", "f1")] == pytest.approx(expected)
    assert scores["yes_no_accuracy"] == accuracy_score(truths, guesses)
    assert scores["yes_share"] == np.mean(guesses)
    mute = values(graded(questions, [""] * 40))
    assert (mute["yes_no_accuracy"], mute["yes_share"]) == (0, 0)


def test_captions_of_one_image_are_its_references_for_bleu_rouge_and_cider(questions_of):
    rng, vocabulary = random.Random(0), "a dog cat runs sits on the red mat grass near it".split()  # noqa: SIM905

    def sentence():
        return " ".join(rng.choices(vocabulary, k=rng.randint(4, 12)))

    references = [[sentence() for _ in range(rng.randint(2, 4))] for _ in range(20)]
    own = ["", "dog", *(f"{each[0]} {sentence()}"[:30].strip() for each in references[2:])]
    questions = questions_of(
        [{"image": f"{n}.png", "captions": x} for n, x in enumerate(references)]
    )
    result = graded(questions, [own[each.origin.index] for each in questions])
    scores, streams = values(result), [[(x + [None] * 4)[n] for x in references] for n in range(4)]
    assert (result.headline, result.scores["model"]["bleu"].count) == ("rouge_l", 20)
    assert 0 < scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(own, streams).score / 100)
    expected, _ = Cider().compute_score(
        dict(enumerate(references)), {n: [x] for n, x in enumerate(own)}
    )
    assert 0 < scores["cider"] == pytest.approx(expected)
    for ours, name in (("rouge_1", "rouge1"), ("rouge_2", "rouge2"), ("rouge_l", "rougeL")):
        found = map(RougeScorer([name]).score_multi, references, own)
        assert scores[ours] == pytest.approx(np.mean([each[name].fmeasure for each in found]))


def test_unigram_f1_and_distinct_on_a_worked_example(questions_of):
    questions = questions_of(asked(["The cat sat down", "dogs bark"]))
    texts = ["A cat, cat sat!", "cat sat"]
    scores = values(graded(questions, texts, metrics=["unigram_f1", "distinct"]))
    assert scores["unigram_f1"] == pytest.approx((2 / 3 + 0) / 2)
    assert (scores["dist_1"], scores["dist_2"]) == (3 / 6, 3 / 4)
    assert "bleu" not in scores


@pytest.mark.parametrize(
    "text", ["кошка спит на тёплой печке", "一只猫在垫子上睡觉", "बिल्ली चटाई पर सो रही"]
)
def test_a_right_answer_in_another_script_gets_full_marks(questions_of, text):
    scores = values(graded(questions_of(asked([text])), [text]))
    assert len(words(text)) in (5, 9)
    assert [scores[x] for x in ("bleu", "rouge_2", "unigram_f1")] == pytest.approx([1, 1, 1])


def test_interval_is_that_of_scipy_on_whole_images():
    means = np.random.default_rng(0).random(200)
    measure, units = mean_of(dict(enumerate(means.repeat(5)))), np.arange(200).repeat(5)
    expected = bootstrap([means], np.mean, method="percentile", rng=0).confidence_interval
    assert measure.score(range(1000), units).interval == pytest.approx(expected, abs=0.004)
    low, high = measure.score(range(1000), range(1000)).interval
    assert high - low < (expected.high - expected.low) / 2
    assert measure.score(range(5), units).interval is None


def test_questions_that_share_any_image_are_resampled_together(questions_of):
    images = [["0.png", "1.png"], "1.png", "2.png", None, None]
    units = [x.unit for x in questions_of([tiny.row("Q", "A", image=each) for each in images])]
    assert [units.index(each) for each in units] == [0, 0, 2, 3, 4]


def test_breakdown_by_any_column(questions_of):
    rows = asked(["red"] * 4, meta={"Hard": True})
    for row, kind in zip(rows, ["x", "x", 7, None], strict=True):
        row["Question Type"] = kind
    by = ["question type", "meta.hard", "answer"]
    found = graded(questions_of(rows), ["red", "no", "red", "no"], by=by).breakdowns
    matches = {x: {y: own["exact_match"].value for y, own in found[x].items()} for x in by}
    expected = [{"x": 0.5, "7": 1, "(none)": 0}, {"true": 0.5}, {"red": 0.5}]
    assert matches == dict(zip(by, expected, strict=True))


def test_verdict_says_whether_the_model_looks_at_the_image(questions_of):
    truths = ["red", "blue"] * 15
    questions, guesses = questions_of(asked(truths)), ["red"] * 30
    assert graded(questions, truths, guesses).remarks[0].startswith("The model uses the image")
    lucky = graded(questions, [*truths[:2], *guesses[2:]], guesses)
    assert (lucky.ignores_image, "IGNORES THE IMAGE" in lucky.remarks[0]) == (True, True)
    assert "too few images" in graded(questions[:9], truths[:9], guesses[:9]).remarks[0]
    faint = graded(questions, [(0.5, x) for x in guesses], guesses)
    assert (faint.ignores_image, "Only its loss" in faint.remarks[0]) == (False, True)


def test_metric_that_fits_no_question_is_reported(questions_of):
    result = graded(questions_of(asked(["red"])), ["red"], metrics=["vqa_accuracy"])
    unclear = graded(questions_of(asked(["Owl"], choices=["Bat", "Wren"])), ["Owl"])
    assert unclear.remarks == ["1 reference(s) do not name one of their row's choices."]
    assert result.remarks == ["vqa_accuracy applies to none of these questions."]
