"""Writes the topics of Python's language reference as documents, as `help()` shows them.

They are by the Python Software Foundation and its contributors, under the PSF licence.
"""

import json
from pathlib import Path
from pydoc_data.topics import topics

FILE = Path(__file__).parent / "data/manual.jsonl"


def main() -> None:
    # Long topics repeat the short ones, which would put test text among the training text.
    seen: set[str] = set()
    rows = []
    for topic in sorted(topics.values(), key=len):
        paragraphs = [each for each in topic.split("\n\n") if each not in seen]
        seen.update(paragraphs)
        if text := "\n\n".join(paragraphs).strip():
            rows.append(json.dumps({"text": text}) + "\n")
    FILE.parent.mkdir(exist_ok=True)
    FILE.write_text("".join(rows))


if __name__ == "__main__":
    main()
