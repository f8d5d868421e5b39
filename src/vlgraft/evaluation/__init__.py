"""Scores the merged model on the test sets, and reports on it."""
