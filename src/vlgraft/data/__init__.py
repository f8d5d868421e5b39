"""Source files -> records -> token rows -> steps -> packs."""
