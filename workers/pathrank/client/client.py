"""The blocking client."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Self

from pathrank.client.encoding import RequestLike
from pathrank.client.messages import build_event, build_feedback, build_request
from pathrank.client.transport import DEFAULT_RANK_TIMEOUT_SECONDS, DEFAULT_SEND_TIMEOUT_SECONDS
from pathrank.client.transport_factory import create_transport
from pathrank.client.waiting import run_blocking
from pathrank.settings import Settings, load_settings
from pathrank_schemas.inbound import Id, Time
from pathrank_schemas.outbound import Ranking, Result


class Client:
    """A connection to a deployment, over its HTTP API or over Kafka. Create one per process; it is thread-safe.

    If `servers` is an http:// or https:// URL, the client calls that API with `token`, which defaults to
    `settings.api.token`. Otherwise `servers`, a comma-separated list of host:port, overrides `settings.kafka.servers`,
    and the constructor blocks until it has connected. `settings` defaults to the `PATHRANK_*` environment variables.

    Methods raise InvalidMessage, without sending anything, for a message that the workers would reject. They and
    the constructor raise PathrankError if the API or Kafka fails.
    """

    def __init__(
        self, servers: str | None = None, *, token: str | None = None, settings: Settings | None = None
    ) -> None:
        settings = settings or load_settings()
        self._limits = settings.limits
        self._transport = create_transport(servers, token, settings, is_async=False)
        self._event_weights = None if self._transport.reports_invalid_messages else settings.affinity.event_weights
        run_blocking(self._transport.connect())

    def send_event(
        self,
        agent_id: Id,
        type: str,
        item_id: Id | None = None,
        features: Collection[str] | Mapping[str, float] | None = None,
        timestamp: Time | datetime | None = None,
        *,
        request_id: Id | None = None,
        timeout: float = DEFAULT_SEND_TIMEOUT_SECONDS,
    ) -> None:
        """Send an event, and block until the broker has acknowledged it or `timeout` seconds have passed.

        `timestamp` defaults to the current time. With `request_id`, the id of the ranking that served the item, the
        event also counts as feedback on that result. Over Kafka, a custom `type` must be in this client's
        `settings.affinity.event_weights`.
        """
        event = build_event(
            self._limits,
            self._event_weights,
            agent_id=agent_id,
            type=type,
            item_id=item_id,
            features=features,
            timestamp=timestamp,
            request_id=request_id,
        )
        run_blocking(self._transport.send_message(event, timeout))

    def merge_agents(
        self,
        source_id: Id,
        target_id: Id,
        *,
        timestamp: Time | datetime | None = None,
        timeout: float = DEFAULT_SEND_TIMEOUT_SECONDS,
    ) -> None:
        """Move the interactions, explicit mutes and path memory of `source_id` to `target_id`, as after a login.

        It moves what is dated up to `timestamp`, which defaults to the current time, and blocks as `send_event` does.
        This client's next ranking for `target_id` reflects the merge. Repeating it is harmless.
        """
        event = build_event(
            self._limits,
            self._event_weights,
            agent_id=target_id,
            type="merge",
            source_id=source_id,
            timestamp=timestamp,
        )
        run_blocking(self._transport.send_message(event, timeout))

    def send_feedback(
        self,
        ranking: Ranking | None = None,
        result: Result | None = None,
        rating: float | None = None,
        *,
        agent_id: Id | None = None,
        request_id: Id | None = None,
        item_id: Id | None = None,
        shown: Sequence[Id] | None = None,
        timeout: float = DEFAULT_SEND_TIMEOUT_SECONDS,
    ) -> None:
        """Send feedback on a ranking, and block until the broker has acknowledged it or `timeout` seconds have passed.

        Name the ranking by `ranking`, or by `agent_id` and `request_id`. Then give either a `rating` from -1 to 1 for
        one of its results, named by `result` or `item_id`, or `shown`, the ids that were displayed, in order.
        """
        feedback = build_feedback(
            self._limits,
            ranking=ranking,
            result=result,
            rating=rating,
            agent_id=agent_id,
            request_id=request_id,
            item_id=item_id,
            shown=shown,
        )
        run_blocking(self._transport.send_message(feedback, timeout))

    def rank(self, request: RequestLike, timeout: float = DEFAULT_RANK_TIMEOUT_SECONDS) -> Ranking:
        """Send `request` and block until its ranking arrives.

        The request is sent with a new `request_id`, so that it cannot match an earlier ranking. If it has an id of
        its own, that becomes the prefix. The ranking reflects the events and the ratings of a `result` that this client
        has sent for the agent, or else has `personalised` set to false.

        Raises RankingTimeout if connecting, sending and waiting take more than `timeout` seconds together, and
        RequestRefused if the worker rejects the request.
        """
        return run_blocking(self._transport.fetch_ranking(build_request(self._limits, request), timeout))

    def close(self) -> None:
        """Close the connections. Calls of `rank` that are waiting on Kafka raise PathrankError. It is idempotent."""
        run_blocking(self._transport.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
