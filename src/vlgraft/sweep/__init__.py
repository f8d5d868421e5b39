"""Searches an experiment's space with Optuna. Each point is a trial with a folder of its own."""
