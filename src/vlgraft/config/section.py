"""What every section of the settings has in common."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

CREDENTIALS = re.compile(r"\w+://[^/]*:[^/]*@")


def _without_credentials(text: str) -> str:
    if CREDENTIALS.match(text):
        raise ValueError(
            "settings go to MLflow and dvc.lock, so give credentials in the environment"
        )
    return text


Text = Annotated[str, Field(min_length=1), AfterValidator(_without_credentials)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation != bool:  # noqa: E721
            raise ValueError("it is not a switch")
        return value

    @property
    def is_default(self) -> bool:
        return self.model_dump() == type(self)().model_dump()

    def refusing(self, problems: Mapping[str, object]) -> Self:
        """`problems` maps each reason to whether it holds."""
        for reason, holds in problems.items():
            if holds:
                raise ValueError(reason)
        return self
