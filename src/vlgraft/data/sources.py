"""One source file read whole: its records, the digests of its images, and its unusable rows."""

from dataclasses import dataclass
from pathlib import Path

from vlgraft.config.schema import DataSettings, Source
from vlgraft.data.digests import UNREADABLE, DigestCache, combined_digest
from vlgraft.data.llava import read_llava
from vlgraft.data.records import ImageFile, Record, Rejection
from vlgraft.errors import UserError

SPLITS = ("pretrain", "finetune", "test")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    records: list[Record]
    rejections: list[Rejection]
    image_digests: dict[str, str]
    digest: str  # Changes with the file and with any image that it names.

    def images_of(self, record: Record) -> tuple[ImageFile, ...]:
        return tuple(ImageFile(path, self.image_digests[path]) for path in record.image_paths)


def configured_sources(settings: DataSettings) -> dict[str, Source]:
    sources: dict[str, Source] = {split: getattr(settings, split) for split in SPLITS}
    return {split: source for split, source in sources.items() if source.source}


def read_source(split: str, source: Source, cache: DigestCache) -> SourceFile:
    path = Path(str(source.source)).expanduser()
    if not path.is_file():
        raise UserError(f"data.{split}.source: {path} is not a file.")
    folder = Path(source.images).expanduser() if source.images else path.parent
    if not folder.is_dir():
        raise UserError(f"data.{split}.images: {folder} is not a folder.")

    rows = list(read_llava(path, folder))
    if not rows:
        raise UserError(f"data.{split}.source: {path} has no rows.")
    digests = cache.of_images(
        image for row in rows if isinstance(row, Record) for image in row.image_paths
    )
    if digests and not any(Path(image).exists() for image in digests):
        raise UserError(
            f"None of the images in {path} exist, starting with {next(iter(digests))}. "
            f"Set data.{split}.images to the folder that their paths start from."
        )
    rows = [_reject_unreadable(row, digests) if isinstance(row, Record) else row for row in rows]
    # Taken after reading, so that it gives away an edit made at any time before.
    file_digest = cache.of_files([str(path)])[str(path)]
    return SourceFile(
        path=path,
        records=[row for row in rows if isinstance(row, Record)],
        rejections=[row for row in rows if isinstance(row, Rejection)],
        image_digests=digests,
        digest=combined_digest([file_digest, *digests.values()]),
    )


def _reject_unreadable(record: Record, digests: dict[str, str]) -> Record | Rejection:
    for path in record.image_paths:
        if digests[path].startswith(UNREADABLE):
            return Rejection(record.row, f"{path} {digests[path]}")
    return record
