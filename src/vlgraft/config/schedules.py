"""`schedules.yaml`: when `vlgraft serve` runs what."""

from typing import Any, Self

from pydantic import Field, model_validator

from vlgraft.config.section import Section


class Scheduled(Section):
    cron: str | None = None
    interval_minutes: float | None = Field(None, gt=0)
    timezone: str = "UTC"
    experiment: str | None = None
    changes: dict[str, Any] = Field({}, alias="set")

    @model_validator(mode="after")
    def _has_one_rhythm(self) -> Self:
        has_one = bool(self.cron) != bool(self.interval_minutes)
        return self.refusing({"it needs either cron or interval_minutes": not has_one})
