"""Prefect flows. They decide when the pipeline runs; `dvc.yaml` decides what runs."""

from vlgraft.environment import quiet_dependencies

quiet_dependencies()
