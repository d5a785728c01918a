"""Converts MovieLens ratings to events, and measures profile exactness, the effect of mutes, and predictive quality."""

import csv
import time
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

import numpy as np
import typer

from benchmarks.direct_sum import compute_direct_sums, compute_max_difference
from benchmarks.harness import publish_messages, start_apache_kafka, start_stack
from benchmarks.report import JsonOption, print_report
from benchmarks.workload import encode_message
from pathrank.offline.ranker import Ranker

# Maps an agent id to that agent's events in time order.
Histories = dict[str, list[dict]]

_MIN_HEAVY_USER_RATINGS = 500
_TRAINING_FRACTION = 0.8
_WEIGHT_TOLERANCE = 1e-5
_BOOTSTRAP_RESAMPLE_COUNT = 2000
_CATALOG_SIZE = 500
_RESULT_LIMIT = 20


def read_histories(data_directory: Path) -> Histories:
    """Return each user's ratings as events, with the movie's genres as features."""
    with (data_directory / "movies.csv").open(encoding="utf-8", newline="") as movies_file:
        genres_by_movie = {row["movieId"]: row["genres"].split("|") for row in csv.DictReader(movies_file)}
    events_by_user = defaultdict(list)
    with (data_directory / "ratings.csv").open(encoding="utf-8", newline="") as ratings_file:
        for row in csv.DictReader(ratings_file):
            events_by_user[row["userId"]].append(
                {
                    "agent_id": row["userId"],
                    "type": _get_event_type(float(row["rating"])),
                    "item_id": row["movieId"],
                    "timestamp": int(row["timestamp"]),
                    "features": genres_by_movie[row["movieId"]],
                }
            )
    return {user_id: sorted(events, key=lambda event: event["timestamp"]) for user_id, events in events_by_user.items()}


def _get_event_type(star_rating: float) -> str:
    if star_rating >= 4:
        return "save"
    return "dislike" if star_rating <= 2.5 else "open"


def shift_timestamps(events: list[dict], end_timestamp: float) -> list[dict]:
    """Return copies of `events`, shifted in time so that the last one occurs at `end_timestamp`."""
    return [event | {"timestamp": event["timestamp"] + end_timestamp - events[-1]["timestamp"]} for event in events]


def measure_exactness(histories: Histories) -> dict:
    """Ingest all events through Kafka, shuffled and a quarter duplicated, and compare profiles with direct sums."""
    rng = Random(0)
    end_timestamp = int(time.time())
    events = [event for history in histories.values() for event in shift_timestamps(history, end_timestamp)]
    sent_events = events + rng.sample(events, len(events) // 4)
    rng.shuffle(sent_events)
    with start_apache_kafka() as kafka, start_stack(kafka) as stack:
        stack.start_workers("ingest", "ingest")
        # Encoded messages are sent without a key, so each user's events are spread over all partitions.
        publish_messages(stack, "events", map(encode_message, sent_events))
        stack.wait_until_ingested()
        now = time.time()
        profiles = stack.read_profiles(histories, now)
    expected_weights = compute_direct_sums(events, now)
    errors = [compute_max_difference(profiles[user_id].weights, expected_weights[user_id]) for user_id in histories]
    return {
        "ratings": len(events),
        "events_sent": len(sent_events),
        "readers": len(histories),
        "wrong_profiles": sum(error > _WEIGHT_TOLERANCE for error in errors),
        "largest_error": max(errors),
    }


def compute_user_auc(history: list[dict], now: float) -> float | None:
    """Return the probability that a held-out liked movie scores above a held-out disliked one.

    The profile is built from the earliest 80% of `history`, and the rest is held out. A muted movie scores 0. Returns
    None unless the held-out events include both a save and a dislike.
    """
    training_count = int(_TRAINING_FRACTION * len(history))
    test_events = [event for event in history[training_count:] if event["type"] != "open"]
    is_liked = np.array([event["type"] == "save" for event in test_events])
    if is_liked.all() or not is_liked.any():
        return None
    ranker = Ranker(events=shift_timestamps(history[:training_count], now), at=now)
    nodes = [{"id": event["item_id"], "features": event["features"]} for event in test_events]
    ranking = ranker.rank({"request_id": 1, "agent_id": history[0]["agent_id"], "nodes": nodes, "limit": len(nodes)})
    scores_by_movie = {result.id: result.score for result in ranking.primaries}
    scores = np.array([scores_by_movie.get(event["item_id"], 0) for event in test_events])
    # Each (liked, disliked) pair is 1 if it is ordered correctly, 0 if tied, and -1 otherwise.
    pair_signs = np.sign(scores[is_liked, None] - scores[~is_liked])
    return float((pair_signs.mean() + 1) / 2)


def measure_auc(histories: Histories) -> dict:
    """Return the mean AUC and its 95% bootstrap interval for all users, heavy users and users with odd ids."""
    now = int(time.time())
    rng = np.random.default_rng(0)
    auc_by_user = {
        user_id: auc for user_id, history in histories.items() if (auc := compute_user_auc(history, now)) is not None
    }
    user_groups = {
        "all": list(auc_by_user),
        "heavy": [user_id for user_id in auc_by_user if len(histories[user_id]) >= _MIN_HEAVY_USER_RATINGS],
        # The affinity formula was selected on the users with even ids.
        "odd_ids": [user_id for user_id in auc_by_user if int(user_id) % 2],
    }
    metrics = {}
    for group_name, user_ids in user_groups.items():
        aucs = np.array([auc_by_user[user_id] for user_id in user_ids])
        resampled_means = rng.choice(aucs, (_BOOTSTRAP_RESAMPLE_COUNT, len(aucs))).mean(axis=1)
        metrics[f"auc_{group_name}"] = {
            "mean": round(aucs.mean().item(), 3),
            "interval": np.quantile(resampled_means, [0.025, 0.975]).round(3).tolist(),
            "readers": len(user_ids),
        }
    return metrics


def measure_mutes(histories: Histories) -> dict:
    """Rank the most rated movies for each user at the time of that user's last rating, and count the results."""
    events = [event for history in histories.values() for event in history]
    genres_by_movie = {event["item_id"]: event["features"] for event in events}
    most_rated = Counter(event["item_id"] for event in events).most_common(_CATALOG_SIZE)
    nodes = [{"id": movie_id, "features": genres_by_movie[movie_id]} for movie_id, _ in most_rated]
    metrics = Counter()
    for user_id, history in histories.items():
        ranker = Ranker(events=history, at=history[-1]["timestamp"])
        ranking = ranker.rank({"request_id": 1, "agent_id": user_id, "nodes": nodes, "limit": _RESULT_LIMIT})
        horizon_start = ranker.now - ranker.settings.affinity.horizon_seconds
        disliked_ids = {
            event["item_id"] for event in history if event["type"] == "dislike" and event["timestamp"] >= horizon_start
        }
        metrics.update(
            users_below_limit=int(len(ranking.primaries) < _RESULT_LIMIT),
            users_with_mutes=int(bool(ranker.profile(user_id).muted)),
            users_with_suspended_mutes=int(ranking.stats.suspended_mutes > 0),
            disliked_results=sum(result.id in disliked_ids for result in ranking.primaries),
        )
    return dict(metrics)


def main(data: Path, kafka: bool = True, auc: bool = True, as_json: JsonOption = False) -> None:
    """DATA is the directory of ml-latest-small. Without affinity, every AUC would be 0.5.

    Exits with 1 if a user gets fewer than 20 of the 500 most rated movies, or a disliked one.
    """
    histories = read_histories(data)
    metrics = measure_mutes(histories)
    if auc:
        metrics |= measure_auc(histories)
    if kafka:
        metrics |= measure_exactness(histories)
    print_report(metrics, as_json)
    if metrics["users_below_limit"] or metrics["disliked_results"]:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
