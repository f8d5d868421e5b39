"""Finds, opens and caches files: on disk, on S3, on the Hub and behind URLs."""
