"""The base class of every settings section."""

from pydantic import BaseModel, ConfigDict

SECONDS_PER_DAY = 86_400.0


class BaseConfig(BaseModel):
    """An immutable settings section that rejects unknown keys, infinities and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
