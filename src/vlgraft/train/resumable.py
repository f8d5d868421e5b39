"""Runs a training so that it can be stopped at any moment, and taken up again."""

import shutil
import time
from collections.abc import Generator
from pathlib import Path

from vlgraft.config.training import Checkpointing
from vlgraft.console import say
from vlgraft.errors import Stopped, UserError, first_line, is_disk_full
from vlgraft.launch import rank
from vlgraft.lifetime import stop_requests
from vlgraft.train.checkpoints import Checkpoints, read_record
from vlgraft.train.loop import StepResult
from vlgraft.train.ranks import from_first_rank, join_ranks, summed
from vlgraft.train.session import Training


class ResumableRun:
    """Every rank makes one. The first keeps the files, and tells the others where they are."""

    def __init__(self, root: Path, run_name: str, settings: Checkpointing) -> None:
        self._settings = settings
        self._files = Checkpoints(root, run_name, settings) if rank() == 0 else None
        newest = self._files.newest() if self._files else None
        self.key = self._files.run_key(newest) if self._files else ""
        join_ranks()
        self._resumed = from_first_rank(newest)
        record = read_record(self._resumed) if self._resumed else {}
        self.history = [StepResult(*each) for each in record.get("history", [])]
        self._loss_scale = record.get("loss_scale")
        if self._resumed:
            say(f"Resuming after step {len(self.history)}, from {self._resumed}.")

    def steps(self, training: Training) -> Generator[StepResult, None, None]:
        every_steps, minutes = self._settings.every_steps, self._settings.every_minutes
        saved_at, is_finished = time.monotonic(), False
        try:
            with stop_requests() as requested:
                for result in training.run(self._resumed, len(self.history), self._loss_scale):
                    is_late = bool(minutes and time.monotonic() - saved_at > 60 * minutes)
                    must_stop, is_late = summed(requested.is_set(), is_late)  # type: ignore[assignment]
                    is_last = result.step == len(training.steps)
                    is_due = every_steps and result.step % every_steps == 0
                    if saves := must_stop or is_late or is_due or is_last:
                        result = result._replace(val_loss=training.validation_loss())
                    self.history.append(result)
                    yield result
                    if saves:
                        # Even the last: DVC deletes the outputs of a stage that did not end.
                        self._save(training, with_optimizer=not is_last)
                        saved_at = time.monotonic()
                    if must_stop:
                        raise Stopped(f"Stopped after step {result.step}. Run it again to resume.")
            is_finished = True
        finally:
            if self._files:
                self._files.close(is_finished)

    def _save(self, training: Training, with_optimizer: bool) -> None:
        partial = from_first_rank(self._files.new_partial() if self._files else Path())
        step = len(self.history)
        try:
            loss_scale = training.save(partial, with_optimizer)
            summed(0)  # No rank may still be writing, or leave before the files are safe.
            if self._files:
                record = {"run_key": self.key, "loss_scale": loss_scale, "history": self.history}
                losses = {x.step: x.val_loss for x in self.history if x.val_loss is not None}
                self._files.commit(
                    partial, step, record, min(losses, key=losses.__getitem__, default=None)
                )
            summed(0)
        except Exception as error:
            if not is_disk_full(error):
                raise
            shutil.rmtree(partial, ignore_errors=True)
            raise UserError(
                f"The disk is full, so step {step} was not saved ({first_line(error)}). Earlier "
                "checkpoints are whole. Free some space, and run it again to resume."
            ) from None
