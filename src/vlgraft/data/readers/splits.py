"""Finds the splits of a folder, so that its test files are never trained on."""

import re
from collections import defaultdict

from vlgraft.data.records import Remark
from vlgraft.errors import UserError

SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
}
WORD = re.compile(f"(?<![a-z])({'|'.join(SPLIT_OF_WORD)})(?![a-z])")
NUMBERING = re.compile(r"[-_. \d]*(?:of[-_\d]+)?")  # As in train2017 and test-00000-of-00002.


def of_split(names: list[str], folder: str, splits: list[str]) -> tuple[set[str], list[Remark]]:
    """Those of the names that belong to the first of `splits` that there is.

    The names start from `folder`, and have no suffix.
    """
    owners = _owners(names)
    present = set(owners.values())
    if len(present) < 2:
        return set(names), []
    wanted = [SPLIT_OF_WORD.get(split, split) for split in splits]
    if wanted[0] == "train" and present != {"test", "validation"}:
        kept = {"train", None}
    elif found := [split for split in wanted if split in present]:
        kept = {found[0]}
    else:
        choices = " or ".join(sorted(filter(None, present)))
        raise UserError(f"{folder} has no {splits[0]} split. Set `split` to {choices}.")
    others = defaultdict(list)
    for name in names:
        if owners[name] not in kept:
            others[owners[name] or "no"].append(name)
    remarks = [
        Remark(
            folder, None, f"{len(own):,} file(s) of {split} split are left out, from {own[0]} on"
        )
        for split, own in others.items()
    ]
    return {name for name in names if owners[name] in kept}, remarks


def _owners(names: list[str]) -> dict[str, str | None]:
    """A split's word counts if it is a whole name, or all that tells two names apart."""
    candidates: dict[str, tuple[str, str]] = {}
    twins: dict[str, set[str]] = defaultdict(set)
    for name in names:
        for part in name.lower().split("/"):
            if match := WORD.search(part):
                rest = part.replace(match[0], "")
                rest = "" if NUMBERING.fullmatch(rest) else re.sub(r"\d", "", rest)
                twins[rest].add(SPLIT_OF_WORD[match[0]])
                if name not in candidates or (candidates[name][1] and not rest):
                    candidates[name] = SPLIT_OF_WORD[match[0]], rest
    sure = {name: x for name, (x, rest) in candidates.items() if not rest or len(twins[rest]) > 1}
    return {name: sure.get(name) for name in names}
