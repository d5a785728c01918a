"""A LangChain retriever that ranks the results of the caller's graph search. It requires the `langchain` extra."""

import asyncio
import heapq
import inspect
from collections.abc import Awaitable, Callable, Mapping
from itertools import islice
from typing import Any, override

from langchain_core.callbacks import AsyncCallbackManagerForRetrieverRun, CallbackManagerForRetrieverRun
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableConfig, ensure_config
from pydantic import ConfigDict, Field

from pathrank.client.async_client import AsyncClient
from pathrank.client.client import Client
from pathrank.client.encoding import format_id
from pathrank.client.errors import RequestRefused
from pathrank.client.results import to_dict
from pathrank.client.transport import DEFAULT_RANK_TIMEOUT_SECONDS
from pathrank.offline.ranker import Ranker
from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.inbound import Id
from pathrank_schemas.outbound import Ranking

type _Request = Mapping[str, Any]

_CONFIGURABLE_FIELDS = ("agent_id", "session_id")


class PathrankRetriever(BaseRetriever):
    """Runs `search(query, agent_id)`, ranks the request that it returns, and returns a document for each result.

    `agent_id` and `session_id` come from the keyword arguments of a call, or else from `configurable` in its config,
    or else from the retriever. Any other keyword argument of a call is a field of the request, such as `preset`.

    A call raises RequestRefused if the request is rejected, and otherwise the errors of `search` and of `ranker`.
    """

    model_config = ConfigDict(extra="forbid")

    # Returns a request, as the request builders do. With `ainvoke`, it may be a coroutine function.
    search: Callable[[str, Any], _Request | Awaitable[_Request]]
    # An AsyncClient requires `ainvoke`.
    ranker: Client | AsyncClient | Ranker
    agent_id: str | int | None = None
    session_id: str | int | None = None
    # The maximum number of documents. By default, only the request's `limit` applies, to each of its two lists.
    k: int | None = Field(default=None, ge=1)
    # Whether the request's roots are documents too.
    include_primaries: bool = True
    # The timeout of a client's `rank`, in seconds.
    timeout: float = Field(default=DEFAULT_RANK_TIMEOUT_SECONDS, gt=0)

    @override
    def invoke(self, input: str, config: RunnableConfig | None = None, **kwargs: Any) -> list[Document]:
        return super().invoke(input, config, **_get_configured_ids(config) | kwargs)

    @override
    async def ainvoke(self, input: str, config: RunnableConfig | None = None, **kwargs: Any) -> list[Document]:
        return await super().ainvoke(input, config, **_get_configured_ids(config) | kwargs)

    @override
    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **arguments: Any
    ) -> list[Document]:
        if isinstance(self.ranker, AsyncClient) or inspect.iscoroutinefunction(self.search):
            raise TypeError("a retriever with an AsyncClient or an async `search` requires `ainvoke`, not `invoke`")
        agent_id = self._resolve_agent_id(arguments)
        request = self._complete_request(self.search(query, agent_id), query, agent_id, arguments)
        return self._build_documents(request, self._rank_blocking(self.ranker, request), arguments)

    @override
    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **arguments: Any
    ) -> list[Document]:
        agent_id = self._resolve_agent_id(arguments)
        search_result = await asyncio.to_thread(self.search, query, agent_id)
        if isinstance(search_result, Awaitable):
            search_result = await search_result
        request = self._complete_request(search_result, query, agent_id, arguments)
        if isinstance(self.ranker, AsyncClient):
            ranking = await self.ranker.rank(request, self.timeout)
        else:
            ranking = await asyncio.to_thread(self._rank_blocking, self.ranker, request)
        return self._build_documents(request, ranking, arguments)

    def _resolve_agent_id(self, arguments: Mapping[str, Any]) -> Id:
        agent_id: Id | None = arguments.get("agent_id", self.agent_id)
        if agent_id is None:
            raise InvalidMessage("agent_id", "is required: give it to the retriever, to the call or in `configurable`")
        return agent_id

    def _complete_request(self, request: object, query: str, agent_id: Id, arguments: Mapping[str, Any]) -> _Request:
        """Return the `request` of `search` with the query, the ids and the fields in a call's `arguments`."""
        if not isinstance(request, Mapping):
            reason = f"returned {format_excerpt(request)}, not a request: use a builder such as request_from_cypher"
            raise InvalidMessage("search", reason)
        defaults = {"query": query, "session_id": self.session_id, "limit": arguments.get("k", self.k)}
        # LangChain itself reads `verbose`.
        overrides = {name: value for name, value in arguments.items() if name not in ("k", "verbose")}
        return {**defaults, **request, **overrides, "agent_id": agent_id}

    def _rank_blocking(self, ranker: Client | Ranker, request: _Request) -> Ranking:
        if isinstance(ranker, Client):
            return ranker.rank(request, self.timeout)
        ranking = ranker.rank(request)
        if ranking.error:
            raise RequestRefused(ranking.error)
        return ranking

    def _build_documents(self, request: _Request, ranking: Ranking, arguments: Mapping[str, Any]) -> list[Document]:
        text_by_id = {
            format_id(node["id"], "nodes"): node["text"]
            for node in request.get("nodes") or ()
            if isinstance(node.get("text"), str)
        }
        # Merging preserves the order of each list, which diversity and interleaving do not sort by score.
        primaries = ranking.primaries if self.include_primaries else []
        results = heapq.merge(primaries, ranking.related, key=lambda result: -result.score)
        ranking_metadata = {
            "agent_id": ranking.agent_id,
            "request_id": ranking.request_id,
            "session_id": ranking.session_id,
            "constraints": ranking.constraints,
            "personalised": ranking.personalised,
        }
        return [
            Document(
                id=result.id,
                page_content=text_by_id.get(result.id) or result.id,
                metadata=to_dict(result) | {"item_id": result.id} | ranking_metadata,
            )
            for result in islice(results, arguments.get("k", self.k))
        ]


def _get_configured_ids(config: RunnableConfig | None) -> dict[str, Any]:
    """Return the ids in `configurable`, which LangChain passes to `invoke` but not to a retriever's own methods."""
    configurable = ensure_config(config).get("configurable", {})
    return {name: configurable[name] for name in _CONFIGURABLE_FIELDS if name in configurable}
