"""Turns a row's columns into records. Nothing here knows what kind of file the row came from."""
