"""The one training loop, and what feeds and executes it."""
