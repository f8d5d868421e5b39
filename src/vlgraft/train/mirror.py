"""Copies checkpoints to S3 in the background, and fetches them on another machine."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from s3fs import S3FileSystem

from vlgraft.console import say
from vlgraft.data.storage.files import link_or_copy
from vlgraft.data.storage.s3 import check_bucket, explaining
from vlgraft.errors import UserError


class Mirror:
    """A copy counts only if it has its `last_file`, which is sent after all the others."""

    def __init__(self, prefix: str, last_file: str) -> None:
        self.prefix, self._last_file = prefix, last_file
        with explaining(self.prefix):
            self._fs = S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        self._uploader = ThreadPoolExecutor(1)
        self._waiting: list[tuple[Future[None], Path]] = []
        self._damaged: set[str] = set()

    def names(self, is_needed: bool) -> set[str]:
        """If it `is_needed`, an outage fails the stage: starting afresh could waste days."""
        try:
            with explaining(self.prefix):
                return self._whole_copies()
        except UserError as error:
            if is_needed:
                raise UserError(f"checkpoint.mirror: {error}") from None
            say(f"The mirror cannot be read, so only local checkpoints count. {error}")
            return set()

    def download(self, name: str, folder: Path) -> None:
        with explaining(self.prefix):
            start = len(f"{self.prefix}/{name}/".removeprefix("s3://"))
            for key in self._fs.find(f"{self.prefix}/{name}"):
                if ".." not in key[start:].split("/"):
                    (path := folder / key[start:].lstrip("/")).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    self._fs.get_file(key, str(path))

    def distrust(self, name: str) -> None:
        self._damaged.add(name)

    def send(self, checkpoint: Path, scratch: Path, keep: int, spared: set[str]) -> None:
        """Returns at once. If uploads fall behind, those that have not begun give way to this.

        The `spared` checkpoints beside it go too, if the mirror lacks them.
        """
        # Hard links keep the files alive if a checkpoint is rotated out meanwhile.
        for path in filter(Path.exists, map(checkpoint.with_name, {checkpoint.name, *spared})):
            shutil.copytree(path, scratch / path.name, copy_function=link_or_copy)
        for future, links in self._waiting:
            if future.cancel():
                shutil.rmtree(links.parent, ignore_errors=True)
        self._waiting = [each for each in self._waiting if not each[0].done()]
        links = scratch / checkpoint.name
        self._waiting.append((self._uploader.submit(self._upload, links, keep, spared), links))

    def wait(self) -> None:
        self._uploader.shutdown()

    def _upload(self, folder: Path, keep: int, spared: set[str]) -> None:
        try:
            with explaining(self.prefix):
                good = self._whole_copies() - self._damaged
                for copy in (x for x in sorted(folder.parent.iterdir()) if x.name not in good):
                    files = [path for path in copy.rglob("*") if path.is_file()]
                    for path in sorted(files, key=lambda each: each.name == self._last_file):
                        self._fs.put_file(
                            str(path), f"{self.prefix}/{path.relative_to(folder.parent)}"
                        )
                    self._damaged.discard(copy.name)
                # Only now, with a newer copy whole, may older ones go.
                kept = {*sorted(good | {folder.name})[-keep:], *spared}
                for key in self._fs.ls(self.prefix):
                    if (name := key.rpartition("/")[2]) < folder.name and name not in kept:
                        self._fs.rm_file(f"{key}/{self._last_file}")
                        self._fs.rm(key, recursive=True)
        except UserError as error:
            say(f"{folder.name} was not mirrored, and training goes on. {error}")
        finally:
            shutil.rmtree(folder.parent, ignore_errors=True)

    def _whole_copies(self) -> set[str]:
        check_bucket(self._fs, self.prefix)
        keys = (key.split("/") for key in self._fs.find(self.prefix))
        return {parts[-2] for parts in keys if parts[-1] == self._last_file}
