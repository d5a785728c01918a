"""Starts the servers of the HTTP benchmark: pathrank's API, and the FastAPI peer with the same profiles."""

import time
from typing import NamedTuple

import msgspec

from benchmarks.speed.http_load import HttpLoad
from benchmarks.speed.in_process import assert_responses_match
from benchmarks.speed.ingest import spawn_peer
from benchmarks.speed.peers.boosted_trees import train_booster
from benchmarks.speed.peers.plain_profiles import write_interests
from pathrank import Client
from pathrank.embedded.processes import ChildProcess, find_free_port, is_listening
from pathrank.storage.profile_store import ProfileQuery
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from tests.support.stack import Stack

_TOKEN = "benchmark"
_TRAINING_REQUEST_COUNT = 30


class HttpServer(NamedTuple):
    stack: Stack
    process: ChildProcess
    port: int
    has_shadow: bool

    def create_load(self, requests: list[dict]) -> HttpLoad:
        return HttpLoad(self.port, _TOKEN, requests)


def start_api(stack: Stack, *, has_shadow: bool, **settings: object) -> HttpServer:
    """Start an API worker, and block until it is ready. `settings` are as for `Stack.configure`."""
    port = find_free_port()
    stack.configure(API_PORT=port, API_TOKEN=_TOKEN, MODEL_SHADOW=has_shadow, **settings)
    (worker,) = stack.start_workers("api")
    return HttpServer(stack, worker, port, has_shadow)


def start_fastapi_peer(stack: Stack, requests: list[dict]) -> HttpServer:
    """Start the peer with a copy of the profiles of the agents of `requests`, and block until it is ready."""
    now = time.time()
    profiles = stack.read_profiles({request["agent_id"] for request in requests}, now)
    queries = [ProfileQuery(agent_id, now, list(profile.weights), []) for agent_id, profile in profiles.items()]
    snapshots = stack.run_with_store(lambda store: store.read_snapshots(queries, now))
    for agent_id, snapshot in zip(profiles, snapshots, strict=True):
        write_interests(stack.redis, agent_id, snapshot.interests, now)

    booster_path = stack.directory / "booster.txt"
    model = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    train_booster(model, requests[:_TRAINING_REQUEST_COUNT], now).save_model(booster_path)
    port = find_free_port()
    stack.configure(API_TOKEN=_TOKEN)
    peer = stack.enter_context(spawn_peer(stack, "on_fastapi", str(port), str(booster_path)))
    peer.wait_until("the FastAPI peer", lambda: is_listening(port))
    return HttpServer(stack, peer, port, has_shadow=False)


def assert_rankings_match(api: HttpServer, peer: HttpServer, request: dict) -> None:
    """Assert that both servers give `request` the same static results, and that the peer's model scores them."""
    rankings = []
    for server in (api, peer):
        with Client(f"http://127.0.0.1:{server.port}", token=_TOKEN) as client:
            rankings.append(client.rank(request, timeout=60))
    assert all(result.model_score is not None for result in rankings[1].related)
    api_results, peer_results = (
        {result.id: [result.score, msgspec.structs.asdict(result.parts)] for result in ranking.related}
        for ranking in rankings
    )
    assert api_results.keys() == peer_results.keys()
    assert_responses_match(api_results, peer_results)
