"""`Client` and `AsyncClient` behave alike over Kafka and over HTTP, against real workers."""

import asyncio
import inspect
import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import pathrank
from pathrank import AsyncClient, Client, InvalidMessage, PathrankError, RankingTimeout, RequestRefused
from pathrank.client.transport import decode_ranking
from pathrank.embedded.processes import wait_until
from pathrank_schemas.topics import MIN_OFFSETS_HEADER
from tests.support.clients import CLIENT_CLASSES, open_client
from tests.support.messages import make_event, make_request


@pytest.fixture(params=["kafka", "http"])
def client_options(request, api):
    options = {"settings": api.stack.settings}
    return options | {"servers": api.url, "token": api.token} if request.param == "http" else options


@pytest.fixture(params=CLIENT_CLASSES)
def client(request, client_options):
    with open_client(request.param, **client_options) as client:
        yield client


def wait_for_messages(stack, kind, agent_id, count):
    def read_messages():
        messages = [json.loads(record.value) for record in stack.read_records(kind) if record.key == agent_id.encode()]
        return len(messages) >= count and messages

    return wait_until(f"{count} {kind}", read_messages)


def test_ranking_reflects_an_event_and_every_feedback_form_reaches_its_topic(client, shared_stack):
    agent_id = uuid.uuid4().hex
    request = make_request(agent_id)
    ranking = client.rank(request, timeout=60)
    assert ranking.request_id.startswith(request["request_id"] + "-")
    assert "cargo" in [result.id for result in ranking.related]

    ids = {"agent_id": agent_id, "request_id": ranking.request_id}
    result = ranking.related[0]
    client.send_feedback(ranking, result, 0.5)
    client.send_feedback(**ids, item_id=result.id, rating=0)
    client.send_feedback(**ids, shown=[result.id, 7])
    client.send_event(agent_id, "dislike", "cargo", request_id=ranking.request_id)
    next_ranking = client.rank(request, timeout=60)
    assert next_ranking.personalised
    assert "cargo" not in [result.id for result in next_ranking.related]

    feedback = wait_for_messages(shared_stack, "feedback", agent_id, 3)
    assert all(message.pop("timestamp") <= time.time() for message in feedback)
    assert feedback == [
        ids | {"path": result.path, "relations": result.relations, "rating": 0.5},
        ids | {"item_id": result.id, "rating": 0},
        ids | {"shown": [result.id, 7]},
    ]
    (event,) = wait_for_messages(shared_stack, "events", agent_id, 1)
    assert event["request_id"] == ranking.request_id


def test_errors_name_the_field_and_a_closed_client_rejects_calls(client):
    ranking = pathrank.rank(make_request("ada"))
    ids = {"agent_id": "ada", "request_id": "r1"}
    for field, arguments in [
        ("rating", ids | {"item_id": "a"}),
        ("shown", ids | {"shown": ["a"], "rating": 1}),
        ("shown", ids | {"shown": "abc"}),
        ("request_id", {"agent_id": "ada", "item_id": "a", "rating": 1}),
        ("ranking", ids | {"ranking": ranking, "item_id": "a", "rating": 1}),
        ("item_id", {"ranking": ranking, "result": ranking.related[0], "item_id": "a", "rating": 1}),
        ("result", ids | {"result": ranking.related[0], "rating": 1}),
    ]:
        with pytest.raises(InvalidMessage) as error:
            client.send_feedback(**arguments)
        assert error.value.field == field
    with pytest.raises(InvalidMessage, match=r"^alpha"):
        client.rank(make_request("ada", alpha=2))
    with pytest.raises(RequestRefused, match=r"^paths\[0\]"):
        client.rank(make_request("ada", paths=[[0, 1]]), timeout=60)
    with pytest.raises(RankingTimeout, match="within 0 s"):
        client.rank(make_request("ada"), timeout=0)

    client.close()
    with pytest.raises(PathrankError, match="is closed"):
        client.rank(make_request("ada"))
    with pytest.raises(PathrankError, match="is closed"):
        client.send_event("ada", "open", "post")


def test_threads_and_tasks_receive_their_own_rankings(client_options):
    requests = [{"request_id": "same", "agent_id": "concurrent", "nodes": [{"id": index}]} for index in range(32)]

    async def rank_in_tasks():
        async with AsyncClient(**client_options) as client:
            return await asyncio.gather(*(client.rank(request, timeout=60) for request in requests))

    with Client(**client_options) as client, ThreadPoolExecutor(8) as executor:
        thread_rankings = list(executor.map(lambda request: client.rank(request, timeout=60), requests))
    for rankings in (thread_rankings, asyncio.run(rank_in_tasks())):
        assert [ranking.primaries[0].id for ranking in rankings] == list(map(str, range(32)))


def test_cancelled_calls_leave_the_async_client_usable(client_options):
    async def cancel_then_rank():
        client = AsyncClient(**client_options)
        try:
            # The first call is cancelled while it connects, and the others while they wait for their rankings.
            for _ in range(3):
                task = asyncio.create_task(client.rank(make_request("cancelled"), timeout=60), eager_start=True)
                task.cancel()
                assert (await client.rank(make_request("cancelled"), timeout=60)).related
                assert task.cancelled()
        finally:
            await client.close()

    asyncio.run(cancel_then_rank())


def test_only_path_feedback_makes_the_next_kafka_request_wait(stack):
    ranking = pathrank.rank(make_request("ada"))
    with Client(settings=stack.settings) as client, ThreadPoolExecutor(2) as executor:
        client.send_feedback(ranking, item_id="cargo", rating=1)
        client.send_feedback(ranking, shown=["cargo"])
        executor.submit(client.rank, make_request("ada"), 60)
        stack.wait_for_records("requests", 1)
        client.send_feedback(ranking, ranking.related[0], 1)
        executor.submit(client.rank, make_request("ada"), 60)
        records = stack.wait_for_records("requests", 2)
        client.close()
    assert [MIN_OFFSETS_HEADER in dict(record.headers) for record in records] == [False, True]


def test_async_client_has_the_signatures_of_client():
    method_names = [name for name in vars(Client) if not name.startswith("_")]
    assert "rank" in method_names
    for name in ["__init__", *method_names]:
        assert inspect.signature(getattr(AsyncClient, name)) == inspect.signature(getattr(Client, name))
    assert all(inspect.iscoroutinefunction(getattr(AsyncClient, name)) for name in method_names)


def test_to_dict_equals_the_json_of_each_result_type(api):
    wire_ranking = api.rank(make_request("to-dict"))
    assert pathrank.to_dict(decode_ranking(json.dumps(wire_ranking).encode())) == wire_ranking

    ranker = pathrank.Ranker([make_event("ada", "dislike", "post", features=["java"], timestamp=time.time())])
    for value in (ranker.rank(make_request("ada")), ranker.shadow(make_request("ada")), ranker.profile("ada")):
        assert type(value) is getattr(pathrank, type(value).__name__)
        assert json.loads(json.dumps(pathrank.to_dict(value))) == pathrank.to_dict(value)
