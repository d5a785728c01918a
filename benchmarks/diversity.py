"""Measures on MovieLens how `diversity` trades distinct genres in the top 10 against liked films.

Each user's earlier half of ratings is the history, and a film is liked if the user rated it 4 or more in the later
half. The caller's `similarity` comes from one of two retrievers, which are built from the earlier halves alone.
`diversity` is selected on the users with even ids, and reported on the others.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import typer

from benchmarks.movielens import Histories, read_histories
from benchmarks.report import JsonOption, print_report
from pathrank.offline.ranker import Ranker
from pathrank.settings import Settings
from pathrank_models.pipeline import build_ranking
from pathrank_schemas.inbound import Node, Request

_DIVERSITY_VALUES = (0, 0.1, 0.2, 0.25, 0.3, 0.4, 0.5)
_CATALOG_SIZE = 500
_RESULT_LIMIT = 10
_MIN_GENRE_GAIN = 0.3
_BOOTSTRAP_RESAMPLE_COUNT = 2000
# As in docs/feed.md: the ratings span years, and a rated film must stay seen.
_SETTINGS = Settings(affinity={"half_life_days": 3650})

# Maps a user's row to a score for each film of the catalog.
type Retriever = Callable[[int], np.ndarray]


def build_retrievers(pasts: list[list[dict]]) -> tuple[list[str], dict[str, Retriever]]:
    """Return the most liked films, and retrievers by popularity and by the cosine of films' likes (item kNN)."""
    films = sorted({event["item_id"] for past in pasts for event in past})
    column_by_film = {film: column for column, film in enumerate(films)}
    likes = np.zeros((len(pasts), len(films)))
    for row, past in enumerate(pasts):
        likes[row, [column_by_film[event["item_id"]] for event in past if event["type"] == "save"]] = 1
    like_counts = likes.sum(axis=0)
    columns = (-like_counts).argsort(kind="stable")[:_CATALOG_SIZE]
    unit_likes = likes / np.sqrt(np.maximum(like_counts, 1))
    neighbor_scores = likes @ (unit_likes.T @ unit_likes[:, columns])
    retrievers = {"popularity": lambda row: like_counts[columns], "item_knn": neighbor_scores.__getitem__}
    return [films[column] for column in columns], retrievers


def count_genres_and_likes(histories: Histories) -> dict[str, np.ndarray]:
    """Return for each retriever the counts of genres and liked films in the top 10, with shape (user, diversity, 2)."""
    genres_by_film = {event["item_id"]: event["features"] for history in histories.values() for event in history}
    pasts = [history[: len(history) // 2] for history in histories.values()]
    catalog, retrievers = build_retrievers(pasts)
    counts = {name: np.zeros((len(histories), len(_DIVERSITY_VALUES), 2)) for name in retrievers}
    for row, ((user_id, history), past) in enumerate(zip(histories.items(), pasts, strict=True)):
        liked_films = {event["item_id"] for event in history[len(past) :] if event["type"] == "save"}
        ranker = Ranker(past, at=past[-1]["timestamp"], settings=_SETTINGS)
        for name, retrieve_scores in retrievers.items():
            scores = retrieve_scores(row)
            similarities = (scores / (scores.max() or 1)).tolist()
            nodes = [
                Node(film, similarity=similarity, features=genres_by_film[film])
                for film, similarity in zip(catalog, similarities, strict=True)
            ]
            request = Request("r", user_id, nodes=nodes, limit=_RESULT_LIMIT, exclude_seen=["open", "save", "dislike"])
            for index, request.diversity in enumerate(_DIVERSITY_VALUES):
                top_films = [result.id for result in build_ranking(ranker.score_request(request)).primaries]
                genres = {genre for film in top_films for genre in genres_by_film[film]}
                counts[name][row, index] = len(genres), len(liked_films.intersection(top_films))
    return counts


def compute_changes(counts: np.ndarray) -> np.ndarray:
    """Return the relative change of the two counts from diversity 0, given the shape (..., user, diversity, 2)."""
    totals = counts.sum(axis=-3)
    return totals / totals[..., :1, :] - 1


def measure_tradeoff(counts: np.ndarray, is_selection_user: np.ndarray) -> dict:
    """Select the lowest diversity with the required gain in genres, and report it with paired 95% intervals."""
    selection_changes = compute_changes(counts[is_selection_user])
    sufficient_indexes = (selection_changes[:, 0] >= _MIN_GENRE_GAIN).nonzero()[0]
    index = sufficient_indexes[0] if len(sufficient_indexes) else len(_DIVERSITY_VALUES) - 1
    test_counts = counts[~is_selection_user]
    user_count = len(test_counts)
    resampled_rows = np.random.default_rng(0).integers(user_count, size=(_BOOTSTRAP_RESAMPLE_COUNT, user_count))
    intervals = np.quantile(compute_changes(test_counts[resampled_rows])[:, index], [0.025, 0.975], axis=0)
    test_changes = compute_changes(test_counts)
    report = {"diversity": _DIVERSITY_VALUES[index], "users": user_count}
    for column, name in enumerate(("genres", "liked_films")):
        report[name] = {
            "without": round(test_counts[:, 0, column].mean().item(), 3),
            "with": round(test_counts[:, index, column].mean().item(), 3),
            "change": round(test_changes[index, column].item(), 3),
            "interval": intervals[:, column].round(3).tolist(),
        }
    report["changes_on_selection_users"] = dict(
        zip(_DIVERSITY_VALUES, selection_changes.round(3).tolist(), strict=True)
    )
    return report


def main(data: Path, as_json: JsonOption = False) -> None:
    """DATA is the directory of ml-latest-small."""
    histories = read_histories(data)
    is_selection_user = np.array([int(user_id) % 2 == 0 for user_id in histories])
    reports = {
        name: measure_tradeoff(counts, is_selection_user) for name, counts in count_genres_and_likes(histories).items()
    }
    print_report(reports, as_json)


if __name__ == "__main__":
    typer.run(main)
