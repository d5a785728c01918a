"""`PathrankRetriever`."""

import asyncio

import pytest
from langchain_core.runnables import RunnableLambda

import pathrank
from pathrank import InvalidMessage, RequestRefused
from pathrank.integrations.langchain import PathrankRetriever

NODES = [
    {"id": "seed", "similarity": 0.7, "text": "The seed passage"},
    {"id": "rust", "similarity": 0.9, "text": "A passage on Rust", "features": ["topic:rust"]},
    {"id": 7, "similarity": 0.3},
]


def search(query, agent_id):
    edges = [{"source": "seed", "target": "rust", "type": "cites"}]
    return pathrank.request_from_paths(agent_id, [["seed"], ["seed", "rust"], ["seed", 7]], nodes=NODES, edges=edges)


async def search_async(query, agent_id):
    return search(query, agent_id)


def create_retriever(**arguments):
    events = [{"agent_id": "bob", "type": "dislike", "item_id": "rust", "timestamp": 1_799_000_000}]
    return PathrankRetriever(**{"search": search, "ranker": pathrank.Ranker(events, at=1_799_000_001)} | arguments)


def get_ids(documents):
    return [document.id for document in documents]


def test_documents_have_the_text_path_scores_and_feedback_ids():
    documents = create_retriever(agent_id="ada").invoke("passage")
    assert [document.page_content for document in documents] == ["A passage on Rust", "The seed passage", "7"]
    metadata = documents[0].metadata
    assert (metadata["path"], metadata["relations"]) == (["seed", "rust"], ["cites"])
    assert (metadata["agent_id"], metadata["item_id"]) == ("ada", "rust")
    assert metadata["score"] == metadata["static_score"] == pytest.approx(0.9**0.6 * 0.7**0.4)
    assert metadata["request_id"] == documents[1].metadata["request_id"] != ""


def test_ids_come_from_the_call_then_the_config_then_the_retriever():
    retriever = create_retriever(agent_id="ada", session_id="default")
    config = {"configurable": {"agent_id": "bob", "session_id": "configured"}}
    chain = RunnableLambda(str.lower) | retriever
    for documents, expected_ids in (
        (retriever.invoke("passage"), ("ada", "default")),
        (chain.invoke("Passage", config), ("bob", "configured")),
        (asyncio.run(chain.ainvoke("Passage", config)), ("bob", "configured")),
        (retriever.invoke("passage", config, agent_id="eve"), ("eve", "configured")),
        (retriever.batch(["passage"], agent_id="bob", session_id="call")[0], ("bob", "call")),
    ):
        assert (documents[0].metadata["agent_id"], documents[0].metadata["session_id"]) == expected_ids
        assert ("rust" in get_ids(documents)) == (expected_ids[0] != "bob")


def test_options_select_the_documents():
    retriever = create_retriever(agent_id="ada", k=2)
    assert get_ids(retriever.invoke("passage")) == ["rust", "seed"]
    assert get_ids(retriever.invoke("passage", k=1)) == ["rust"]
    assert get_ids(retriever.invoke("passage", exclude=["rust"])) == ["seed", "7"]
    assert get_ids(create_retriever(agent_id="ada", include_primaries=False).invoke("passage")) == ["rust", "7"]


def test_errors_name_their_cause():
    with pytest.raises(InvalidMessage, match=r"^agent_id: is required"):
        create_retriever().invoke("passage")
    with pytest.raises(InvalidMessage, match=r"^search: returned \[\], not a request"):
        create_retriever(search=lambda query, agent_id: []).invoke("passage", agent_id="ada")
    with pytest.raises(RequestRefused, match=r"^alpha"):
        create_retriever().invoke("passage", agent_id="ada", alpha=2)
    with pytest.raises(TypeError, match="requires `ainvoke`"):
        create_retriever(search=search_async).invoke("passage", agent_id="ada")


def test_clients_rank_with_the_feedback_on_a_document(api):
    async def retrieve_async():
        async with pathrank.AsyncClient(api.url, token=api.token) as async_client:
            return await create_retriever(search=search_async, ranker=async_client).ainvoke(
                "passage", agent_id="retriever"
            )

    with pathrank.Client(api.url, token=api.token) as client:
        retriever = create_retriever(ranker=client, agent_id="retriever", timeout=60)
        documents = retriever.invoke("passage")
        assert get_ids(documents) == get_ids(asyncio.run(retriever.ainvoke("passage"))) == ["rust", "seed", "7"]
        ids = {name: documents[0].metadata[name] for name in ("agent_id", "request_id", "item_id")}
        client.send_event(type="dislike", **ids)
    assert get_ids(asyncio.run(retrieve_async())) == ["seed", "7"]
