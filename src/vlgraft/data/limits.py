"""Input past these is refused before it can exhaust time or memory. All lie far above real use."""

MAX_PIXELS = 150_000_000
MAX_ROW_BYTES = 64_000_000  # In a file, with any images that the row embeds.
MAX_DIALOGUE_CHARACTERS = 4_000_000  # About a million tokens. Documents are read in passages.
MAX_WRAPPER_BYTES = 1_000_000_000  # One JSON object around all the rows, as in COCO, is read whole.
MAX_NESTING = 100
