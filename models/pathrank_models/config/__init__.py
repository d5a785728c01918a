"""The parameters of the ranking pipeline.

Each class is also a section of the settings, and the field descriptions are the source of docs/settings.md.
"""

from pathrank_models.config.affinity import AffinityConfig
from pathrank_models.config.base import SECONDS_PER_DAY, BaseConfig
from pathrank_models.config.scoring import (
    BoundsConfig,
    DampeningConfig,
    DecayConfig,
    FreshnessConfig,
    RankingConfig,
    ScoringConfig,
)

__all__ = [
    "SECONDS_PER_DAY",
    "AffinityConfig",
    "BaseConfig",
    "BoundsConfig",
    "DampeningConfig",
    "DecayConfig",
    "FreshnessConfig",
    "RankingConfig",
    "ScoringConfig",
]
