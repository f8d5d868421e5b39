"""Timings and scores beside other tools. Run each as `python -m benchmarks.NAME`."""

from vlgraft.environment import quiet_dependencies

quiet_dependencies()
