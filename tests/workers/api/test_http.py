"""Authentication, routing and request bodies."""

import gzip
import json
import socket

import pytest

from tests.support.messages import make_request

ROUTES = [("POST", "/v1/rank"), ("POST", "/v1/events"), ("POST", "/v1/feedback"), ("GET", "/v1/agents/ada")]
MAX_BYTES = 4 * 1024 * 1024


def send_headers(api, *header_lines):
    """Send only the headers of a ranking request, and return the connection as a file."""
    lines = ["POST /v1/rank HTTP/1.1", "Host: test", f"Authorization: Bearer {api.token}", *header_lines, "", ""]
    with socket.create_connection(("127.0.0.1", api.port), timeout=20) as connection:
        connection.sendall("\r\n".join(lines).encode())
        return connection.makefile("rwb", buffering=0)


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_route_requires_token(api, method, path):
    for authorization in (None, "", "Bearer", api.token, f"Basic {api.token}", f"Bearer {api.token}x", "Bearer \xff"):
        response = api.call(method, path, headers={"Authorization": authorization})
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert response.json["error"]["field"] == "Authorization"
    assert api.call(method, path, headers={"Authorization": f"bearer {api.token}"}).status != 401


def test_unknown_route_and_method(api):
    for path in ("/", "/v1/agents/", "/v1/agents/a/b"):
        assert api.call("GET", path).status == 404
    response = api.call("GET", "/v1/rank")
    assert (response.status, response.headers["Allow"]) == (405, "POST")


def test_oversized_body_is_rejected_before_it_is_sent(api):
    with send_headers(api, f"Content-Length: {MAX_BYTES + 1}", "Expect: 100-continue") as connection:
        assert connection.readline().startswith(b"HTTP/1.1 413")


def test_expected_body_is_requested(api):
    body = json.dumps(make_request("ada")).encode()
    with send_headers(api, f"Content-Length: {len(body)}", "Expect: 100-continue") as connection:
        assert connection.readline() + connection.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.write(body)
        assert connection.readline().startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(("size", "expected_status"), [(MAX_BYTES, 202), (MAX_BYTES + 1, 413)])
def test_size_limit_applies_to_chunked_and_compressed_bodies(api, size, expected_status):
    body = b"[]".ljust(size)
    assert api.call("POST", "/v1/events", body).status == expected_status
    assert api.call("POST", "/v1/events", iter([body])).status == expected_status
    assert api.call("POST", "/v1/events", gzip.compress(body), {"Content-Encoding": "gzip"}).status == expected_status


def test_invalid_content_encoding(api):
    compressed = gzip.compress(b"[]")
    for body in (b"[]", compressed[:-1], compressed * 2):
        assert api.call("POST", "/v1/events", body, {"Content-Encoding": "gzip"}).status == 400
    assert api.call("POST", "/v1/events", b"[]", {"Content-Encoding": "br"}).status == 415
