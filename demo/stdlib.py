"""Writes the source of Python's standard library as documents, one for each top-level module.

It is by the Python Software Foundation and its contributors, under the PSF licence.
"""

import json
import sysconfig
import tokenize
from pathlib import Path

FILE = Path(__file__).parent / "data/stdlib.jsonl"


def main() -> None:
    FILE.parent.mkdir(exist_ok=True)
    with FILE.open("w") as rows:
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            if not path.name.startswith("_sysconfigdata"):  # That one describes this machine.
                with tokenize.open(path) as source:
                    rows.write(json.dumps({"text": source.read()}) + "\n")


if __name__ == "__main__":
    main()
