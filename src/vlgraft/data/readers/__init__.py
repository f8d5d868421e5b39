"""Streams the rows of each kind of file, as plain dictionaries of their columns."""
