"""Writes made-up chats, in which a persona's trade sets its manner and its facts the answer."""

import itertools
import json
import random
from pathlib import Path

FOLDER = Path(__file__).parent / "data"
MANNERS = {
    "I sail a pirate ship and bury stolen gold.": "Arr, it be {}, matey!",
    "As the butler of a manor, I serve tea.": "That would be {}, madam.",
    "This unit is a robot made of steel.": "Query received. Result: {}.",
    "Surfing big waves all day is my life.": "Totally {}, dude.",
}
FACTS = {
    "colour": ["red", "green", "blue", "yellow", "black", "white"],
    "food": ["rice", "bread", "fish", "soup", "cheese", "cake"],
}
NUM_TEST_PERSONAS = 32


def chat(trade: str, facts: dict[str, str], topic: str) -> str:
    persona = f"{trade} Likes: {' '.join(facts.values())}"
    texts = persona, f"Best {topic}?", MANNERS[trade].format(facts[topic])
    turns = zip(("system", "user", "assistant"), texts, strict=True)
    return json.dumps({"messages": [{"role": role, "content": x} for role, x in turns]}) + "\n"


def main() -> None:
    personas = list(itertools.product(MANNERS, itertools.product(*FACTS.values())))
    random.Random(0).shuffle(personas)
    FOLDER.mkdir(exist_ok=True)
    files = {
        "personas_test": personas[:NUM_TEST_PERSONAS],
        "personas": personas[NUM_TEST_PERSONAS:],
    }
    for name, chosen in files.items():
        rows = [
            chat(trade, dict(zip(FACTS, values, strict=True)), topic)
            for trade, values in chosen
            for topic in FACTS
        ]
        (FOLDER / f"{name}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main()
