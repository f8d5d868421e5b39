"""Prefect flows. They decide when the pipeline runs; `dvc.yaml` decides what runs."""

import os

from vlgraft.environment import quiet_dependencies
from vlgraft.lifetime import end_with_parents

quiet_dependencies()
if "PREFECT__FLOW_RUN_ID" in os.environ:  # Started by `vlgraft serve` or by a worker.
    end_with_parents(always=True)
