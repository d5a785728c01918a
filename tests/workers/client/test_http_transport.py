"""The clients' handling of HTTP failures, against a local server with scripted responses."""

import json
import socket
import ssl
import subprocess
import threading
import time
import traceback
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

from pathrank import InvalidMessage, PathrankError, RankingTimeout, RequestRefused
from pathrank.settings import ApiSettings, Settings
from tests.support.clients import CLIENT_CLASSES, open_client
from tests.support.messages import make_request

pytestmark = pytest.mark.parametrize("client_class", CLIENT_CLASSES)

TOKEN = "secret-token"
REQUEST = make_request("ada")
# Actions of the server, in place of a response.
DISCONNECT = "disconnect"
HANG = "hang"


class Reply(NamedTuple):
    status: int
    body: object
    headers: tuple = ()


class Call(NamedTuple):
    path: str
    authorization: str
    body: bytes
    client_port: int
    received_at: float


RANKING = Reply(200, {"request_id": "r1", "agent_id": "ada"})
ACCEPTED = Reply(202, {"accepted": 1})


def make_error(status, field="server", reason="is overloaded", headers=()):
    return Reply(status, {"error": {"field": field, "reason": reason}}, headers)


@contextmanager
def serve_replies(*replies, ssl_context=None):
    """Yield the URL of a server that sends `replies` in order, and the list of the calls that it has received."""
    remaining_replies = iter(replies)
    calls = []
    stop_event = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            calls.append(Call(self.path, self.headers["Authorization"], body, self.client_address[1], time.monotonic()))
            reply = next(remaining_replies)
            if reply == HANG:
                stop_event.wait()
            if reply in (HANG, DISCONNECT):
                self.close_connection = True
                return
            content = json.dumps(reply.body).encode()
            self.send_response(reply.status)
            for name, value in (*reply.headers, ("Content-Length", len(content))):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.server_port}", calls
        finally:
            stop_event.set()
            server.shutdown()


def assert_omits_token(error):
    """Assert that the token is in neither the exception's traceback nor any exception that it refers to."""
    assert TOKEN not in "".join(traceback.format_exception(error))
    while error:
        assert TOKEN not in repr(error)
        error = error.__context__


def test_calls_share_a_connection_and_use_the_path_prefix_and_the_token_of_the_settings(client_class):
    settings = Settings(api=ApiSettings(token=TOKEN))
    with serve_replies(ACCEPTED, RANKING) as (url, calls):
        with open_client(client_class, f"{url}/prefix/", settings=settings) as client:
            client.send_event("ada", "open", "post")
            client.rank(REQUEST)
        assert TOKEN not in repr(client_class(url, token=TOKEN))
    assert [call.path for call in calls] == ["/prefix/v1/events", "/prefix/v1/rank"]
    assert {call.authorization for call in calls} == {f"Bearer {TOKEN}"}
    assert calls[0].client_port == calls[1].client_port


def test_same_body_is_sent_again_after_retry_after_and_after_a_disconnect(client_class):
    replies = [make_error(503, headers=[("Retry-After", "1")]), DISCONNECT, ACCEPTED]
    with serve_replies(*replies) as (url, calls), open_client(client_class, url, token=TOKEN) as client:
        client.send_event("ada", "open", "post")
    assert [call.body for call in calls] == [calls[0].body] * 3
    assert calls[1].received_at - calls[0].received_at >= 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [(make_error(503, headers=[("Retry-After", "3600")]), "503.*is overloaded"), (HANG, "no response")],
)
def test_overloaded_or_unresponsive_api_causes_a_timeout(client_class, reply, cause):
    with serve_replies(reply, reply) as (url, _), open_client(client_class, url, token=TOKEN) as client:
        timeout = 0.2 if reply == HANG else 60
        with pytest.raises(RankingTimeout, match=cause):
            client.rank(REQUEST, timeout=timeout)
        with pytest.raises(PathrankError, match=f"not acknowledged.*{cause}"):
            client.send_event("ada", "open", "post", timeout=timeout)


@pytest.mark.parametrize(
    ("replies", "error_class", "message"),
    [
        ([make_error(413, "message", "is too large")], RequestRefused, "^message: is too large"),
        ([make_error(401, "Authorization", "is wrong")], PathrankError, "rejected the token"),
        ([make_error(500, reason=f"echo: Bearer {TOKEN}")], PathrankError, "status 500"),
        ([Reply(400, f"a proxy's page with {TOKEN}")], PathrankError, "status 400$"),
        ([Reply(307, "", [("Location", "/elsewhere")])], PathrankError, "status 307$"),
        ([Reply(200, "a login page")], PathrankError, "is not a ranking"),
        ([Reply(200, "", [("Content-Length", "1")])] * 2, PathrankError, "cannot use the API"),
        ([DISCONNECT, DISCONNECT], PathrankError, "cannot use the API"),
    ],
)
def test_failure_names_its_cause_and_omits_the_token(client_class, replies, error_class, message):
    with (
        serve_replies(*replies) as (url, _),
        open_client(client_class, url, token=TOKEN) as client,
        pytest.raises(error_class, match=message) as error,
    ):
        client.rank(REQUEST, timeout=60)
    assert_omits_token(error.value)


def test_event_that_only_the_server_rejects_is_an_invalid_message(client_class):
    with (
        serve_replies(make_error(400, "features", "has too many")) as (url, _),
        open_client(client_class, url, token=TOKEN) as client,
        pytest.raises(InvalidMessage, match=r"^features: has too many"),
    ):
        client.send_event("ada", "open", "post")


def test_rejected_connection_is_not_a_timeout(client_class):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        with open_client(client_class, url, token=TOKEN) as client, pytest.raises(PathrankError) as error:
            client.rank(REQUEST, timeout=60)
    assert str(error.value).startswith(f"cannot use the API at {url}")


@pytest.mark.parametrize(
    ("address", "token", "message"),
    [
        ("http://127.0.0.1", None, "needs a token"),
        ("http://127.0.0.1", f"{TOKEN}\n", "printable ASCII"),
        (f"http://user:{TOKEN}@127.0.0.1", "token", "URL must be"),
        (f"http://127.0.0.1?token={TOKEN}", "token", "URL must be"),
        ("http://127.0.0.1:port", TOKEN, "URL must be"),
        ("http://", TOKEN, "URL must be"),
        ("127.0.0.1:8710", TOKEN, "starts with http://"),
    ],
)
def test_malformed_address_or_token_is_rejected_by_the_constructor(client_class, address, token, message):
    with pytest.raises(PathrankError, match=message) as error:
        client_class(address, token=token)
    assert_omits_token(error.value)


@pytest.mark.apache_kafka
def test_https_requires_a_trusted_certificate(client_class, tmp_path, monkeypatch):
    certificate_path, key_path = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate_path, "-keyout", key_path], check=True, capture_output=True)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(certificate_path, key_path)
    with serve_replies(RANKING, ssl_context=ssl_context) as (url, calls):
        with open_client(client_class, url, token=TOKEN) as client, pytest.raises(PathrankError, match="certificate"):
            client.rank(REQUEST, timeout=60)
        assert not calls
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
        with open_client(client_class, url, token=TOKEN) as client:
            assert client.rank(REQUEST, timeout=60).agent_id == "ada"
