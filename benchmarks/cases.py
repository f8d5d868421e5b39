"""What `make bench` can time. Both sides are given the same case."""

from typing import Any, NamedTuple

import torch

from benchmarks.fixtures import SIZES
from vlgraft.config.schema import Settings

# The length of an epoch: in rows on a CPU, which takes about a second for each, or else in steps.
CPU_ROWS = 64
NUM_STEPS = {"tiny": 2, "135m": 48, "0.5b": 12, "7b": 5} if torch.cuda.is_available() else {}


class Work(NamedTuple):
    stage: str
    rows: str
    has_images: bool
    parts: list[str]


WORKS = {
    "projector": Work("pretrain", "captions", True, ["projector"]),
    "lora": Work("finetune", "instructions", True, ["projector", "lora"]),
    "text-lora": Work("finetune", "instructions", False, ["lora"]),
    "text-pretrain": Work("pretrain", "documents", False, ["language"]),
}


class Case(NamedTuple):
    size: str
    work_name: str
    rows_per_image: int = 0
    fp8: bool = False

    @property
    def name(self) -> str:
        images = f"/{self.rows_per_image}" * bool(self.rows_per_image)
        return f"{self.size}/{self.work_name}{images}{'/fp8' * self.fp8}"

    @property
    def work(self) -> Work:
        return WORKS[self.work_name]

    @property
    def settings(self) -> Any:
        """vlgraft's defaults for the stage: its rows in a step, its rate and its adapters."""
        return getattr(Settings(), self.work.stage)

    @property
    def patches(self) -> int:
        """In each row."""
        vision = SIZES[self.size].vision
        return (vision.image_size // vision.patch_size) ** 2 * self.work.has_images

    @property
    def steps_in_epoch(self) -> int:
        return NUM_STEPS.get(self.size, CPU_ROWS // self.settings.batch_size)

    @property
    def num_rows(self) -> int:
        return self.steps_in_epoch * self.settings.batch_size


CASES = [
    Case(size, work, rows_per_image, fp8)
    for size in ("tiny", "135m", "0.5b", "7b")
    for work in WORKS
    for rows_per_image in ((1, 5) if WORKS[work].has_images else (0,))
    for fp8 in ((False, True) if size == "7b" and rows_per_image == 1 else (False,))
    if size != "7b" or work != "text-pretrain"
]
