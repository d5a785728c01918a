"""Runs the code blocks of docs/feed.md on generated files with the layout of MovieLens."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

import pathrank

GUIDE = (Path(__file__).parents[2] / "docs/feed.md").read_text(encoding="utf-8")
CODE_BY_LANGUAGE = dict(re.findall(r"^```(\w+)\n(.*?)^```$", GUIDE, re.MULTILINE | re.DOTALL))
GENRES = ["Action", "Comedy", "Crime", "Drama", "Horror", "Musical", "Romance", "Sci-Fi", "War", "Western"]
RATED_COUNT = 150


@pytest.fixture(autouse=True)
def _write_files(tmp_path, monkeypatch):
    """User 1 rated the first films, in 2000, and likes action and horror."""
    rng = Random(0)
    movie_rows = ["movieId,title,genres"]
    rating_rows = ["userId,movieId,rating,timestamp"]
    for movie_id in range(400):
        genres = rng.sample(GENRES, rng.randint(1, 2))
        movie_rows.append(f'{movie_id},"Film, The ({movie_id})",{"|".join(genres)}')
        if movie_id < RATED_COUNT:
            rating = 5.0 if {"Action", "Horror"}.intersection(genres) else rng.choice([3.0, 3.5, 3.5, 4.0, 2.5])
            rating_rows.append(f"1,{movie_id},{rating},{964_982_224 + movie_id}")
        rating_rows.append(f"2,{movie_id},1.5,964982224")
    (tmp_path / "movies.csv").write_text("\n".join(movie_rows))
    (tmp_path / "ratings.csv").write_text("\n".join(rating_rows))
    monkeypatch.chdir(tmp_path)


def test_feed_is_unseen_unmuted_and_diverse():
    code = CODE_BY_LANGUAGE["python"]
    assert len(code.splitlines()) < 20
    variables = {}
    exec(code, variables)

    def get_genres(ranking):
        return {genre for result in ranking.primaries for genre in variables["movies"][result.id]["genres"].split("|")}

    ranking = variables["ranking"]
    assert len(ranking.primaries) == 10
    assert all(int(result.id) >= RATED_COUNT for result in ranking.primaries)
    assert ranking.stats.seen == RATED_COUNT
    assert "Horror" not in get_genres(ranking)

    ranker = pathrank.Ranker(variables["events"], settings=variables["settings"])
    plain_genres = get_genres(ranker.rank(variables["request"] | {"diversity": 0}))
    assert "Action" in plain_genres
    assert len(get_genres(ranking)) >= 2 * len(plain_genres)


def test_command_reads_the_same_files():
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    output = subprocess.check_output(["bash", "-ec", CODE_BY_LANGUAGE["sh"]], env=os.environ | {"PATH": search_path})
    assert set(list(json.loads(output)["weights"])[:2]) == {"Action", "Horror"}
