"""Encoder + projector + language model: how they load, run on packs, and are saved."""
