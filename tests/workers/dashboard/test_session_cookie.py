"""The cookie that keeps a browser signed in."""

import time
from unittest.mock import patch

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from pathrank.dashboard.session_cookie import SessionCookie


def get_set_cookie_header(token, headers=None):
    response = web.Response()
    SessionCookie(token).add_to_response(make_mocked_request("POST", "/api/session", headers), response)
    return response.headers["Set-Cookie"]


def is_accepted(token, cookie):
    return SessionCookie(token).is_valid(make_mocked_request("GET", "/api/health", {"Cookie": cookie}))


def test_cookie_is_valid_for_its_token_until_it_expires():
    cookie, other_cookie = (get_set_cookie_header(token).split(";")[0] for token in ("first-token", "second-token"))
    assert "first-token" not in cookie
    assert is_accepted("first-token", f"{cookie}; {other_cookie}")
    assert is_accepted("second-token", f"{cookie}; {other_cookie}")
    assert not is_accepted("second-token", cookie)
    name = cookie.partition("=")[0]
    for invalid_cookie in (cookie.replace("=", "=9"), cookie[:-1], f"{name}=", f'{name}="\\351.\\351"'):
        assert not is_accepted("first-token", invalid_cookie)
    with patch("time.time", return_value=time.time() + 25 * 3600):
        assert not is_accepted("first-token", cookie)


@pytest.mark.parametrize(
    ("headers", "is_secure"),
    [
        ({"Origin": "http://localhost"}, False),
        ({"Origin": "https://localhost"}, True),
        ({"X-Forwarded-Proto": "https"}, True),
    ],
)
def test_cookie_is_secure_behind_a_tls_proxy(headers, is_secure):
    _, *attributes = get_set_cookie_header("token", headers).split("; ")
    assert attributes == ["Max-Age=86400", "HttpOnly", "SameSite=Strict", *["Secure"] * is_secure]
