"""The operations of a client, with the timeouts and errors that are the same on every transport."""

import time
from abc import ABC, abstractmethod

import msgspec

from pathrank.client.errors import RankingTimeout, RequestRefused
from pathrank.client.messages import OutgoingMessage, OutgoingRequest
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.outbound import Ranking

DEFAULT_RANK_TIMEOUT_SECONDS = 5.0
DEFAULT_SEND_TIMEOUT_SECONDS = 30.0

_RANKING_DECODER = msgspec.json.Decoder(Ranking)


class Transport(ABC):
    """Carries a client's messages over Kafka or HTTP.

    A subclass raises TimeoutError, with the cause as its message, at the monotonic time `timeout_at`. It raises
    PathrankError for any other failure.
    """

    # Whether the receiver of a message reports to the caller that it is invalid.
    reports_invalid_messages = False
    _is_closed = False

    async def send_message(self, message: OutgoingMessage, timeout: float) -> None:
        """Return once Kafka has acknowledged `message`. Raises PathrankError, also after `timeout` seconds."""
        self._require_open()
        try:
            await self._deliver_message(message, time.monotonic() + timeout)
        except TimeoutError as error:
            raise PathrankError(f"the message was not acknowledged: {error}") from None

    async def fetch_ranking(self, request: OutgoingRequest, timeout: float) -> Ranking:
        """Return the ranking of `request`. Raises RankingTimeout after `timeout` seconds, and RequestRefused."""
        self._require_open()
        try:
            ranking = await self._exchange_request(request, time.monotonic() + timeout)
        except TimeoutError as error:
            raise RankingTimeout(f"no ranking for request {request.request_id} within {timeout:g} s: {error}") from None
        if ranking.error:
            raise RequestRefused(ranking.error)
        return ranking

    @abstractmethod
    async def connect(self) -> None:
        """Open the connections that are not opened for each call. Raises PathrankError if that fails."""

    @abstractmethod
    async def close(self) -> None:
        """Close the connections, and make later calls raise PathrankError. It is idempotent."""

    @abstractmethod
    async def _deliver_message(self, message: OutgoingMessage, timeout_at: float) -> None:
        """Return once Kafka has acknowledged `message`."""

    @abstractmethod
    async def _exchange_request(self, request: OutgoingRequest, timeout_at: float) -> Ranking:
        """Return the ranking of `request`, which has an `error` if the request was rejected."""

    def _require_open(self) -> None:
        if self._is_closed:
            raise PathrankError("the client is closed")


def decode_ranking(raw: bytes) -> Ranking:
    """Decode a response. Raises PathrankError if it is not a ranking."""
    try:
        return _RANKING_DECODER.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise PathrankError(f"the response is not a ranking: {error}") from None
