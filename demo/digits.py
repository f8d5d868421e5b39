"""Writes the demo's data: scikit-learn's handwritten digits, as LLaVA-style files.

The 1,797 images are the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin
and C. Kaynak (UCI Machine Learning Repository). The text is made from their labels.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

FOLDER = Path(__file__).parent / "data"
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def captions(digit: int) -> dict[str, str]:
    return {"Describe it.": f"The digit {NAMES[digit]}."}


def questions(digit: int) -> dict[str, str]:
    return {
        "Which digit?": str(digit),
        "Spell it.": NAMES[digit],
        "Even or odd?": "odd" if digit % 2 else "even",
    }


def llava_row(image: str, question: str, answer: str) -> str:
    turns = [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": answer}]
    return json.dumps({"image": image, "conversations": turns}) + "\n"


def write_images() -> dict[str, int]:
    """Returns each one's path and digit."""
    digits = load_digits()
    (FOLDER / "images").mkdir(parents=True, exist_ok=True)
    images = [f"images/{index:04}.png" for index in range(len(digits.images))]
    for image, ink in zip(images, digits.images, strict=True):  # ink: [8, 8], from 0 to 16
        Image.fromarray((255 - ink * 255 / 16).astype(np.uint8)).save(FOLDER / image)
    return dict(zip(images, digits.target.tolist(), strict=True))


def main() -> None:
    labels = write_images()
    for name, dialogue in {"captions.jsonl": captions, "questions.jsonl": questions}.items():
        rows = [
            llava_row(image, question, answer)
            for image, digit in labels.items()
            for question, answer in dialogue(digit).items()
        ]
        (FOLDER / name).write_text("".join(rows))


if __name__ == "__main__":
    main()
