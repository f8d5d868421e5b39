"""The machine's load, as MLflow's own monitors measure it."""

import time
from contextlib import suppress
from typing import Any

from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
from mlflow.system_metrics.metrics.disk_monitor import DiskMonitor
from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor

SECONDS_BETWEEN_SAMPLES = 10


class SystemMetrics:
    def __init__(self) -> None:
        self._monitors: list[Any] = [CPUMonitor(), DiskMonitor()]
        with suppress(ImportError, RuntimeError):  # It needs a GPU, and nvidia-ml-py.
            self._monitors.append(GPUMonitor())
        self._due = 0.0

    def sample(self) -> dict[str, float]:
        """Empty if the last one is recent."""
        metrics: dict[str, float] = {}
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + SECONDS_BETWEEN_SAMPLES
            for monitor in self._monitors:
                monitor.collect_metrics()
                metrics |= {f"system/{name}": x for name, x in monitor.aggregate_metrics().items()}
                monitor.clear_metrics()
        return metrics
