"""The parameters of the static scorer."""

import unicodedata
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from pathrank_models.config.affinity import AffinityConfig
from pathrank_models.config.base import BaseConfig
from pathrank_schemas.limits import Limits

# The other affinity settings determine stored sums and mutes, which all presets share.
_PRESET_AFFINITY_FIELDS = ("max_factor", "prior", "history_share")


class DecayConfig(BaseConfig):
    """How a path's score decreases with each hop, and how it is combined with similarity."""

    default_weight: float = Field(
        default=0.7,
        gt=0,
        le=1,
        description="Multiplies a path's decay for each edge whose type is not listed in `weights`.",
    )
    weights: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field(
        default={}, description="Maps an edge type to its decay per hop, which must be above 0 and at most 1."
    )
    floor: float = Field(default=0.05, ge=0, lt=1, description="A path is pruned if its decay is below this value.")
    fusion_alpha: float = Field(
        default=0.6,
        ge=0,
        le=1,
        description="Sets the weight of similarity against structure in relevance, for requests without `alpha`.",
    )
    min_association: float = Field(
        default=0.01, gt=0, le=1, description="An edge's `association_weight` is raised to at least this value."
    )

    @field_validator("weights")
    @classmethod
    def _normalize_relations(cls, weights: dict[str, float]) -> dict[str, float]:
        """Convert the edge types to NFC, in which they are compared."""
        return {unicodedata.normalize("NFC", relation): weight for relation, weight in weights.items()}


class BoundsConfig(BaseConfig):
    """Bounds on the work for one request and on the size of its ranking."""

    max_hops: int = Field(
        default=3, ge=0, le=5, description="Sets the expansion depth for requests without `max_hops`."
    )
    limit: int = Field(
        default=20, ge=1, description="Limits the number of results in each list, for requests without `limit`."
    )
    max_paths: int = Field(
        default=1000, ge=1, description="Limits the number of candidate paths that are kept for one request."
    )
    walk_budget: int = Field(
        default=200_000, ge=1, description="Limits the number of edges that the `strongest` walk tries for one request."
    )
    max_diversified: int = Field(
        default=100,
        ge=1,
        description="Limits the number of results in each list that `diversity` selects. Further ones follow by score.",
    )
    request_ttl_seconds: float = Field(
        default=60,
        ge=0,
        description="A worker responds to a request whose Kafka record is older than this with an `error`, without "
        "ranking it. 0 disables this, for batch use.",
    )


class FreshnessConfig(BaseConfig):
    """The boost for recently published nodes."""

    half_life_days: float = Field(
        default=2, gt=0, description="The freshness boost halves in this many days after a node's `published_at`."
    )
    boost: float = Field(
        default=0.5, ge=0, le=1000, description="The score of a node of age 0 is multiplied by 1 + boost."
    )


class DampeningConfig(BaseConfig):
    """The heuristic score multipliers: gravity, hub, resolution and dated text."""

    gravity: float = Field(
        default=0.5,
        gt=0,
        le=1,
        description="Multiplies the score of a similar node whose `text` shares no word with the query; 1 disables it.",
    )
    gravity_similarity: float = Field(
        default=0.3, ge=0, le=1, description="`gravity` applies only to nodes whose similarity is above this value."
    )
    hub: float = Field(
        default=0.7,
        gt=0,
        le=1,
        description="Multiplies the score of a path on which every node before the last is a hub; 1 disables it.",
    )
    hub_quantile: float = Field(
        default=0.9,
        ge=0,
        lt=1,
        description="A node is a hub if its `mentions` is at or above this quantile of the request's values, "
        "unless that value is a common one.",
    )
    resolution: float = Field(
        default=1.2,
        ge=1,
        le=1000,
        description="Multiplies the score of a constraint or a node of type `decision`; 1 disables it.",
    )
    dated: float = Field(
        default=1.1,
        ge=1,
        le=1000,
        description="Multiplies the score of a node whose `text` contains a date, unless `resolution` applies; "
        "1 disables it.",
    )
    dated_length: int = Field(
        default=50, ge=0, description="`dated` applies only to texts of at least this many characters."
    )


class RankingConfig(BaseConfig):
    """The parameters with which one request is ranked: the top-level sections, or those of its preset."""

    decay: DecayConfig = Field(default_factory=DecayConfig)
    bounds: BoundsConfig = Field(default_factory=BoundsConfig)
    affinity: AffinityConfig = Field(default_factory=AffinityConfig)
    freshness: FreshnessConfig = Field(default_factory=FreshnessConfig)
    dampening: DampeningConfig = Field(default_factory=DampeningConfig)


class ScoringConfig(RankingConfig):
    """All parameters of the ranking pipeline."""

    limits: Limits = Field(default_factory=Limits)
    # The input has only the overrides. After validation, each preset has every value.
    presets: dict[Annotated[str, Field(min_length=1)], RankingConfig] = Field(default={})

    @field_validator("presets", mode="before")
    @classmethod
    def _inherit_top_level_values(cls, presets: object, info: ValidationInfo) -> object:
        if not isinstance(presets, Mapping):
            return presets
        # A top-level section is absent from `info.data` if it is invalid.
        sections = {name: info.data[name].model_dump() for name in RankingConfig.model_fields if name in info.data}
        return {name: _apply_overrides(sections, overrides) for name, overrides in presets.items()}

    @field_validator("presets")
    @classmethod
    def _validate_shared_values(
        cls, presets: dict[str, RankingConfig], info: ValidationInfo
    ) -> dict[str, RankingConfig]:
        shared_fields = [
            ("affinity", name) for name in AffinityConfig.model_fields if name not in _PRESET_AFFINITY_FIELDS
        ]
        for section, field in (*shared_fields, ("bounds", "request_ttl_seconds")):
            for preset_name, preset in presets.items():
                preset_value = getattr(getattr(preset, section), field)
                if section in info.data and preset_value != getattr(info.data[section], field):
                    raise ValueError(
                        f"{preset_name} overrides {section}.{field}, which all presets share. A preset can override "
                        f"decay, freshness, dampening, the other bounds, and of affinity only "
                        f"{', '.join(_PRESET_AFFINITY_FIELDS)}"
                    )
        return presets


def _apply_overrides(inherited: object, overrides: object) -> object:
    """Return `inherited` with the values of `overrides`. Tables are merged by key, at every depth."""
    if isinstance(overrides, BaseModel):
        overrides = overrides.model_dump(exclude_unset=True)
    if isinstance(inherited, Mapping) and isinstance(overrides, Mapping):
        return {**inherited, **{key: _apply_overrides(inherited.get(key), value) for key, value in overrides.items()}}
    return overrides
