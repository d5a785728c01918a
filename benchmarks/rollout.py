"""Measures how often rollouts reach the correct outcome, with simulated users and the product's live test.

Run `python -m benchmarks.rollout [--json]`. docs/rollout.md describes the method.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from benchmarks.report import print_report
from pathrank_models.arrays import FloatArray, IntArray
from pathrank_models.interleaving import Pick, interleave_orders
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.rollout.decisions import RolloutEvidence, decide_rollout
from pathrank_models.rollout.outcomes import ArmStatistics, GroupStatistics, measure_request, summarize_session
from pathrank_models.rollout.sequential import Moments
from pathrank_schemas.outbound import Group

STATIC_MRR = 0.45
CANDIDATE_COUNT = 20
SHOWN_COUNT = 10
# The probability of a click on an examined result. A user examines rank k with probability 1 / k.
RELEVANT_CLICK_RATE = 0.9
IRRELEVANT_CLICK_RATE = 0.02
# Both limits are in sessions for each arm. `*_rolled_back` counts the rollouts that end within the second.
MAX_SESSIONS = 10_000
MAX_SESSIONS_TO_STOP = 1000

_RELEVANT_NODE = 0
_BISECTION_STEPS = 20


@dataclass(frozen=True)
class Scenario:
    """A simulated model, relative to the static scorer."""

    mrr_ratio: float
    # The correlation between the errors of the two scorers' log scores.
    correlation: float
    # The ratio of the standard deviations of those errors. It determines how much a blend changes the order.
    spread_ratio: float


# Measured between the pretrained model and the static scorer, on the model's holdout set.
CORRELATION = 0.8
SPREAD_RATIO = 2.3
SCENARIOS = {
    "good": Scenario(1.1, CORRELATION, SPREAD_RATIO),
    "equal": Scenario(1.0, CORRELATION, SPREAD_RATIO),
    "worse": Scenario(0.8, CORRELATION, SPREAD_RATIO),
    # This model's scores are so extreme that it determines the order at every blend.
    "bad": Scenario(0.8, CORRELATION, spread_ratio=100),
    # This model's errors are independent enough that a small weight of it improves the static order.
    "deceptive": Scenario(0.8, correlation=0.5, spread_ratio=SPREAD_RATIO),
}


@dataclass(frozen=True)
class RolloutOutcome:
    """The end of one simulated rollout."""

    # The last decision, which is "hold" if the sessions ran out.
    action: str
    sessions_per_arm: int


class SessionSimulator:
    """Simulates sessions of one request, in which one of the candidates is relevant.

    All rollouts draw their sessions from one pool of `pool_size` simulated sessions for each arm and blend.
    """

    def __init__(self, scenario: Scenario, seed: list[int], pool_size: int = 50_000) -> None:
        self._pool_size = pool_size
        self._rng = np.random.default_rng(seed)
        static_errors, independent_errors = self._rng.standard_normal((2, pool_size, CANDIDATE_COUNT))
        independent_weight = np.sqrt(1 - scenario.correlation**2)
        model_errors = scenario.correlation * static_errors + independent_weight * independent_errors
        self._static_log_scores = fit_log_scores(static_errors, STATIC_MRR)
        self._model_log_scores = scenario.spread_ratio * fit_log_scores(model_errors, STATIC_MRR * scenario.mrr_ratio)
        self._pools: dict[tuple[Group, float], FloatArray] = {}

    def measure_changed_top_share(self, blend: float) -> float:
        """Return the share of requests whose first result at `blend` is not the static scorer's."""
        return float(np.mean(self._get_orders(blend)[:, 0] != self._get_orders(0)[:, 0]))

    def measure_mrr_change(self, blend: float) -> float:
        """Return the relative change from the static scorer's MRR of the shown results to that at `blend`."""
        ranks = np.arange(1, SHOWN_COUNT + 1)
        blended_total, static_total = (
            ((self._get_orders(weight) == _RELEVANT_NODE) / ranks).sum() for weight in (blend, 0)
        )
        return float(blended_total / static_total - 1)

    def simulate_step(self, blend: float, session_count: int, check_interval: int) -> Iterator[ArmStatistics]:
        """Yield the cumulative statistics of one rollout step after every `check_interval` sessions in each arm."""
        rows = self._rng.integers(self._pool_size, size=(2, session_count))
        sessions = self._get_pool("control", 0)[rows[0]] + self._get_pool("interleaved", blend)[rows[1]]
        for totals in sessions.cumsum(axis=0)[check_interval - 1 :: check_interval]:
            yield _unflatten_statistics(totals.tolist())

    def _get_orders(self, blend: float) -> IntArray:
        """Return the shown nodes of each request. A blend is a geometric mean, which is linear in the log scores."""
        log_scores = blend * self._model_log_scores + (1 - blend) * self._static_log_scores
        return np.argsort(-log_scores, axis=1)[:, :SHOWN_COUNT]

    def _get_pool(self, group: Group, blend: float) -> FloatArray:
        """Return the flattened statistics of the pooled sessions of an arm."""
        if (group, blend) not in self._pools:
            orders = zip(self._get_orders(0).tolist(), self._get_orders(blend).tolist(), strict=True)
            click_draws = self._rng.random((self._pool_size, SHOWN_COUNT)).tolist()
            sessions = []
            for (control, candidate), draws in zip(orders, click_draws, strict=True):
                picks = interleave_orders(control, candidate, seed=draws[0].hex().encode())
                sessions.append(_flatten_statistics(_simulate_clicks(group, picks, draws)))
            self._pools[group, blend] = np.array(sessions)
        return self._pools[group, blend]


def fit_log_scores(errors: FloatArray, mrr: float) -> FloatArray:
    """Return `errors`, of shape (request, node), with the bonus for the relevant node that gives an MRR of `mrr`."""
    margins = errors[:, _RELEVANT_NODE + 1 :] - errors[:, _RELEVANT_NODE, None]
    min_bonus = 0.0
    max_bonus = 5.0
    for _ in range(_BISECTION_STEPS):
        bonus = (min_bonus + max_bonus) / 2
        if np.mean(1 / (1 + np.count_nonzero(margins > bonus, axis=1))) < mrr:
            min_bonus = bonus
        else:
            max_bonus = bonus
    log_scores = errors.copy()
    log_scores[:, _RELEVANT_NODE] += bonus
    return log_scores


def _simulate_clicks(group: Group, picks: list[Pick], draws: list[float]) -> ArmStatistics:
    """Return the statistics of a session that is shown `picks`. `draws` has a uniform random number for each."""
    clicks = [
        (rank, pick.team, 1.0)
        for rank, (pick, draw) in enumerate(zip(picks, draws, strict=True), 1)
        if draw * rank < (RELEVANT_CLICK_RATE if pick.node == _RELEVANT_NODE else IRRELEVANT_CLICK_RATE)
    ]
    return summarize_session(group, [measure_request(clicks)] if clicks else [])


def _flatten_statistics(arms: ArmStatistics) -> list[float]:
    values: list[float] = [arms.wins, arms.losses]
    for group in arms.control, arms.treatment:
        rewards = group.rewards
        values += rewards.count, rewards.total, rewards.sum_of_squares, group.rated_sessions, group.positive_sessions
    return values


def _unflatten_statistics(values: list[float]) -> ArmStatistics:
    wins, losses, *group_values = values
    control, treatment = (
        GroupStatistics(Moments(int(count), total, sum_of_squares), int(rated_count), int(positive_count))
        for count, total, sum_of_squares, rated_count, positive_count in (group_values[:5], group_values[5:])
    )
    return ArmStatistics(control, treatment, wins=int(wins), losses=int(losses))


def simulate_rollout(simulator: SessionSimulator, config: RolloutConfig, check_interval: int) -> RolloutOutcome:
    """Run one rollout until it completes or ends, or has used `MAX_SESSIONS` sessions in each arm."""
    earlier_steps = ArmStatistics()
    for blend in config.steps:
        remaining_sessions = MAX_SESSIONS - earlier_steps.control.rewards.count
        for current_step in simulator.simulate_step(blend, remaining_sessions, check_interval):
            all_steps = earlier_steps + current_step
            action = decide_rollout(blend, RolloutEvidence(current_step, all_steps), config).action
            if action == "step":
                earlier_steps = all_steps
                break
            if action != "hold":
                return RolloutOutcome(action, all_steps.control.rewards.count)
        else:
            break
    return RolloutOutcome("hold", MAX_SESSIONS)


def measure_rollouts(rollout_count: int, check_interval: int, seed: int) -> dict[str, float | None]:
    """Simulate `rollout_count` rollouts of each scenario, and return the metrics by their JSON key."""
    config = RolloutConfig()
    metrics: dict[str, float | None] = {"rollouts": rollout_count, "look_every": check_interval}
    for scenario_index, (name, scenario) in enumerate(SCENARIOS.items()):
        simulator = SessionSimulator(scenario, seed=[seed, scenario_index])
        outcomes = [simulate_rollout(simulator, config, check_interval) for _ in range(rollout_count)]
        ended = [outcome for outcome in outcomes if outcome.action in ("stop", "rollback")]
        timely_count = sum(outcome.sessions_per_arm <= MAX_SESSIONS_TO_STOP for outcome in ended)
        metrics |= {
            f"{name}_promoted": sum(outcome.action == "complete" for outcome in outcomes) / rollout_count,
            f"{name}_rolled_back": timely_count / rollout_count,
            f"{name}_ended": len(ended) / rollout_count,
            f"{name}_median_sessions": median(outcome.sessions_per_arm for outcome in outcomes),
            f"{name}_first_step_changed_top": simulator.measure_changed_top_share(config.steps[0]),
            f"{name}_first_step_mrr_change": simulator.measure_mrr_change(config.steps[0]),
        }
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=500, help="number of rollouts to simulate for each scenario")
    parser.add_argument("--look-every", type=int, default=10, help="sessions in each arm between two decisions")
    parser.add_argument("--seed", type=int, default=0, help="seed of the random number generator")
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    options = parser.parse_args()
    if options.rollouts < 1 or options.look_every < 1 or options.seed < 0:
        parser.error("--rollouts and --look-every must be at least 1, and --seed at least 0")
    metrics = measure_rollouts(options.rollouts, options.look_every, options.seed)
    print_report(metrics, options.json)


if __name__ == "__main__":
    main()
