"""Writes the demo's digits with a fifth of the training labels wrong, and a clean test file."""

import numpy as np
from digits import FOLDER, llava_row, write_images

WRONG_SHARE = 0.2
NUM_TEST_IMAGES = 500


def main() -> None:
    random, labelled = np.random.default_rng(0), list(write_images().items())
    test, training = [], []
    for place, index in enumerate(random.permutation(len(labelled))):
        image, digit = labelled[index]
        if place < NUM_TEST_IMAGES:
            test.append(llava_row(image, "Which digit?", str(digit)))
        else:
            shift = random.integers(1, 10) if random.random() < WRONG_SHARE else 0
            training.append(llava_row(image, "Which digit?", str((digit + shift) % 10)))
    (FOLDER / "mislabelled.jsonl").write_text("".join(training))
    (FOLDER / "clean.jsonl").write_text("".join(test))


if __name__ == "__main__":
    main()
