"""Typed settings, the file that holds them, and the base models that they name."""
