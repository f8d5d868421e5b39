"""Reads a source as `prepare` does, with no weights and no split."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from vlgraft import paths
from vlgraft.config.data import SPLITS, SourceSettings
from vlgraft.config.params import as_override, parse_settings, read_params, with_overrides
from vlgraft.config.schema import Settings
from vlgraft.data.reading import SourceReader
from vlgraft.data.rows import Row, writing_rows
from vlgraft.data.source import Source
from vlgraft.data.tally import Tally, check_rejections
from vlgraft.environment import hide_torch
from vlgraft.snapshot import pin_models, pinned_models, pinned_tokenizer


def check_source(
    location: str, images: str | None, as_json: bool, overrides: Sequence[str]
) -> None:
    """Fails, after showing everything, if `prepare` would."""
    settings, split, options = _choose_settings(location, images, overrides)
    if not settings.model.trust_remote_code:
        hide_torch()
    with tempfile.TemporaryDirectory() as scratch:
        # What a workspace reads now, its pipeline need not read again.
        cache = paths.CACHE if _is_workspace() else Path(scratch)
        source = SourceReader(settings, cache).read(split, options)

        from vlgraft.check.lines import print_lines
        from vlgraft.check.report import show_report
        from vlgraft.data.encode import RowEncoder
        from vlgraft.data.tokenizing import tokenize

        tokenizer = Path(scratch, "tokenizer")
        if settings.model.has_own_tokenizer:
            _make_tokenizer(settings, cache, tokenizer)
        models = pinned_models(settings, pin_models(settings, cache), tokenizer)
        encoder, tally = RowEncoder.for_models(models, settings.data), Tally()
        chosen, on_all_text = source.catalog.in_sample, options.loss_on == "all"
        results = tokenize(source, chosen, encoder, settings, tally, as_json, on_all_text)
        if as_json:
            print_lines(results, encoder)
        else:
            with writing_rows(folder := Path(scratch, "rows")) as writer:
                writer.write(row for _, row in results if isinstance(row, Row))
            training = settings.pretrain if split == "pretrain" else settings.finetune
            show_report(source, tally, folder, encoder, training, settings.seed)
        check_rejections(tally.rejections, source.num_rows, location, settings.data.max_rejected)


def _make_tokenizer(settings: Settings, cache: Path, folder: Path) -> None:
    from vlgraft.data.vocabulary import write_tokenizer

    def read(split: str) -> list[Source]:
        return [SourceReader(settings, cache).read(split, x) for x in settings.data.sources(split)]

    write_tokenizer(settings, pinned_tokenizer(settings, cache), read, folder)


def _is_workspace() -> bool:
    """Other DVC projects have a params.yaml too."""
    return paths.PARAMS.is_file() and Path("stages/snapshot.py").is_file()


def _choose_settings(
    location: str, images: str | None, overrides: Sequence[str]
) -> tuple[Settings, str, SourceSettings]:
    """A source that the workspace names keeps its options. Any other has those of `--set` only."""
    own = with_overrides("data: {}", [as_override("data.finetune.source", location), *overrides])
    settings = parse_settings(own)
    # `--set data.pretrain.images=...` says that the file is meant for that split.
    named = [split for split in SPLITS if any(x.startswith(f"data.{split}.") for x in overrides)]
    split = named[0] if named and "finetune" not in named else "finetune"
    shared = getattr(settings.data, split).model_dump(exclude={"source"})
    options = SourceSettings(source=location, **shared)
    if _is_workspace():
        settings = parse_settings(with_overrides(read_params(paths.PARAMS), overrides))
        for name in named or SPLITS:
            for each in settings.data.sources(name):
                if Path(each.source).expanduser().resolve() == Path(location).resolve():
                    split, options = name, each
    return settings, split, options.model_copy(update={"images": images} if images else {})
