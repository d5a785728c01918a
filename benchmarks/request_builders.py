"""The CPU time of `request_from_cypher` on three hops through a hub, beside that of the Ladybug query itself.

Run `python -m benchmarks.request_builders`.
"""

import gc
import time
import warnings
from functools import partial
from timeit import repeat

import ladybug

import pathrank

_PATH_COUNTS = (100, 21_732)
_ACTOR_COUNT = 5000
_QUERY = """
    MATCH p = (:Film {id: 'film0'})-[:HAS]->(:Genre)<-[:HAS]-(:Film)-[:STARS|WRITTEN_BY]->(person:Person)
    RETURN p, person.fame AS similarity"""


def load_graph(path_count: int) -> ladybug.Connection:
    """Return a database in which `_QUERY` finds `path_count` paths, four through each film of one genre."""
    connection = ladybug.Connection(ladybug.Database(buffer_pool_size=2**29, max_num_threads=1))
    last_film = path_count // 4 - 1
    connection.execute(f"""
        CREATE NODE TABLE Film(id STRING PRIMARY KEY, text STRING);
        CREATE NODE TABLE Genre(id STRING PRIMARY KEY);
        CREATE NODE TABLE Person(id STRING PRIMARY KEY, fame DOUBLE);
        CREATE REL TABLE HAS(FROM Film TO Genre);
        CREATE REL TABLE STARS(FROM Film TO Person, billing INT64);
        CREATE REL TABLE WRITTEN_BY(FROM Film TO Person);
        CREATE (:Genre {{id: 'drama'}});
        COPY Film FROM (UNWIND range(0, {last_film}) AS i RETURN 'film' + string(i), 'The title of film ' + string(i));
        COPY Person FROM (UNWIND range(0, {_ACTOR_COUNT}) AS i RETURN 'person' + string(i), i * 37 % 101 / 101.0);
        COPY HAS FROM (UNWIND range(0, {last_film}) AS i RETURN 'film' + string(i), 'drama');
        COPY STARS FROM (UNWIND range(0, {last_film}) AS i UNWIND [1, 2, 3] AS billing
            RETURN 'film' + string(i), 'person' + string((i * 7 + billing) % {_ACTOR_COUNT}), billing);
        COPY WRITTEN_BY FROM (UNWIND range(0, {last_film}) AS i RETURN 'film' + string(i), 'person' + string(i % 999))
    """)
    return connection


def fetch_rows(connection: ladybug.Connection) -> list:
    return connection.execute(_QUERY).rows_as_dict().get_all()


def main() -> None:
    warnings.simplefilter("ignore", pathrank.PathSamplingWarning)
    print("| paths | step | CPU ms, minimum of 5 |\n|---|---|---|")
    for path_count in _PATH_COUNTS:
        connection = load_graph(path_count)
        rows = fetch_rows(connection)
        build_request = partial(pathrank.request_from_cypher, "ada", rows, edge_fields={"strength": "billing"})
        steps = {
            "query and fetch": partial(fetch_rows, connection),
            "build": build_request,
            "build with max_paths=1000": partial(build_request, max_paths=1000),
        }
        for name, step in steps.items():
            seconds = min(repeat(step, setup=gc.enable, timer=time.process_time, number=1, repeat=5))
            print(f"| {len(rows):,} | {name} | {seconds * 1000:.1f} |")


if __name__ == "__main__":
    main()
