"""Runs a training so that it can be stopped at any moment, and taken up again."""

import shutil
import time
from collections.abc import Generator
from pathlib import Path

import msgspec

from vlgraft.config.training import Checkpointing
from vlgraft.console import say
from vlgraft.data.storage.files import link_or_copy
from vlgraft.errors import Stopped, UserError, first_line, is_disk_full
from vlgraft.launch import rank
from vlgraft.lifetime import stop_requests
from vlgraft.paths import RESUME
from vlgraft.train.checkpoints import RECORD, Checkpoints, read_record
from vlgraft.train.progress import Progress, StepResult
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
        self._resumed, self.progress = from_first_rank(newest), Progress()
        if self._resumed:
            saved = read_record(self._resumed)["progress"]
            self.progress = msgspec.convert(saved, Progress, str_keys=True)
            say(f"Resuming after step {len(self.progress.steps)}, from {self._resumed}.")

    def steps(self, training: Training, output: Path) -> Generator[StepResult, None, None]:
        """`training` must have this run's `progress`.

        At their end, `output` is the bundle of the last step or, with patience, of the best.
        """
        every_steps, minutes = self._settings.every_steps, self._settings.every_minutes
        ships_best = bool(training.settings.validation.patience)
        saved_at, is_finished = time.monotonic(), False
        try:
            with stop_requests() as requested:
                for result in training.run(self._resumed):
                    is_late = bool(minutes and time.monotonic() - saved_at > 60 * minutes)
                    must_stop, is_late = summed(requested.is_set(), is_late)  # type: ignore[assignment]
                    is_due = every_steps and result.step % every_steps == 0
                    best = self.progress.best_step if ships_best or self._settings.keep_best else 0
                    yield result
                    if (
                        must_stop
                        or is_late
                        or is_due
                        or training.is_finished
                        or result.step == best
                    ):
                        # Even the last: DVC deletes the outputs of a stage that did not end.
                        self._save(training, best)
                        saved_at = time.monotonic()
                    if must_stop:
                        requested.set()  # Another rank may have had its signal before this one.
                        raise Stopped(f"Stopped after step {result.step}. Run it again to resume.")
            self._write_output(output, ships_best)
            is_finished = True
        finally:
            if self._files:
                self._files.close(is_finished)

    def _save(self, training: Training, best: int | None) -> None:
        partial = from_first_rank(self._files.new_partial() if self._files else Path())
        step = len(self.progress.steps)
        try:
            training.save(partial)
            summed(0)  # No rank may still be writing, or leave before the files are safe.
            if self._files:
                record = {"run_key": self.key, "progress": msgspec.to_builtins(self.progress)}
                self._files.commit(partial, step, record, best)
            summed(0)
        except Exception as error:
            if not is_disk_full(error):
                raise
            shutil.rmtree(partial, ignore_errors=True)
            raise UserError(
                f"The disk is full, so step {step} was not saved ({first_line(error)}). Earlier "
                "checkpoints are whole. Free some space, and run it again to resume."
            ) from None

    def _write_output(self, output: Path, ships_best: bool) -> None:
        if not self._files:
            return
        last, losses = len(self.progress.steps), self.progress.validation_losses
        wanted = sorted(losses, key=losses.__getitem__) if ships_best else [last]
        step, checkpoint = self._files.first_whole(wanted)
        if step != wanted[0]:
            say(f"The checkpoint of the best step, {wanted[0]}, is lost. Step {step} is kept.")
        elif step != last:
            say(f"Stopped at step {last}. Step {step} had the least validation loss, and is kept.")
        shutil.rmtree(output, ignore_errors=True)
        others = shutil.ignore_patterns(RECORD, RESUME)
        shutil.copytree(checkpoint, output, ignore=others, copy_function=link_or_copy)
