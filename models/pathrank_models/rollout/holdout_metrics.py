"""Measures a model, the static scorer and the incumbents on the model's holdout set, for the gates."""

from collections.abc import Mapping, Sequence

from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation import metrics
from pathrank_models.evaluation.examples import rank_examples
from pathrank_models.evaluation.holdout import unpack_holdout
from pathrank_models.evaluation.statistics import compute_paired_standard_error
from pathrank_models.rollout.gates import STATIC_BASELINE, HoldoutMetrics, PairedMrr
from pathrank_models.ssm.artifact import ModelArtifact


def measure_holdout(
    model: ModelArtifact,
    incumbents: Sequence[ModelArtifact],
    config: ScoringConfig,
    forget_times: Mapping[str, float] = {},
) -> HoldoutMetrics:
    """Compare `model` with the static scorer and with `incumbents`, without the requests that `forget_times` erase.

    This is CPU-bound and can take seconds. Raises ModelError and NonFiniteScoreError.
    """
    examples = unpack_holdout(model.holdout, config, forget_times)
    model_rankings = rank_examples(examples, model)
    model_table, model_multi_hop_table = metrics.tabulate_reciprocal_ranks(examples, model_rankings)

    overall = {}
    multi_hop_mrrs = {}
    baselines = {STATIC_BASELINE: None} | {incumbent.card.version: incumbent for incumbent in incumbents}
    for name, baseline in baselines.items():
        table, multi_hop_table = metrics.tabulate_reciprocal_ranks(examples, rank_examples(examples, baseline))
        multi_hop_mrrs[name] = metrics.compute_mean(multi_hop_table)
        overall[name] = PairedMrr(
            request_count=metrics.count_requests(table),
            baseline_mrr=metrics.compute_mean(table),
            model_mrr=metrics.compute_mean(model_table),
            standard_error=compute_paired_standard_error(model_table, table),
        )
    return HoldoutMetrics(
        request_count=metrics.count_requests(model_multi_hop_table),
        static_mrr=multi_hop_mrrs.pop(STATIC_BASELINE),
        model_mrr=metrics.compute_mean(model_multi_hop_table),
        suppressed_constraints=sum(ranked.suppressed_constraints for ranked in model_rankings),
        incumbent_mrrs=multi_hop_mrrs,
        overall=overall,
    )
