"""Checks the settings, and notes the state of the code, the data and the base models."""

from stages import run_stage
from vlgraft.snapshot import take_snapshot

if __name__ == "__main__":
    run_stage(take_snapshot)
