"""Trains or copies the tokenizer, if the settings ask for another than the language model's."""

from stages import run_stage
from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.environment import hide_torch
from vlgraft.reports import mark_skipped
from vlgraft.snapshot import pinned_source_reader, pinned_tokenizer


def main(settings: Settings) -> None:
    if not settings.model.has_own_tokenizer:
        mark_skipped(paths.TOKENIZER)
        return
    if not settings.model.trust_remote_code:
        hide_torch()
    from vlgraft.data.vocabulary import write_tokenizer

    read = pinned_source_reader(settings)
    write_tokenizer(settings, pinned_tokenizer(settings), read, paths.TOKENIZER)


if __name__ == "__main__":
    run_stage(main)
