"""Talks with an exported model: `vlgraft.Chat`, and `vlgraft chat` on top of it."""
