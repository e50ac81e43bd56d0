"""The view token, and the cookie that it becomes."""

import pytest

from sparktrain.certificates import view_token
from sparktrain.server.access import MAX_COOKIES
from tests.support.server import TOKEN, body_of, floats, serving

VIEW = view_token(TOKEN)
VIEWS = ["/", "/dashboard.json", "/metrics", "/openapi.json", "/v1/history", "/v1/status", "/v1/tensors"]


@pytest.fixture(scope="module")
def http():
    with serving() as http:
        yield http


@pytest.fixture(params=["header", "link", "cookie"])
def bringing(request, http):
    """Calls a route with a token, in each of the three ways."""

    def call(token, method, path, body=b""):
        query = "worker=a&seq=1&base=0&rows=1&final=1"
        if request.param == "link":
            return http.call(method, f"{path}?token={token}&{query}&", body, token=None)
        if request.param == "cookie":
            cookie = f"Cookie: other=1; sparktrain-{http.port}={token}"
            return http.call(method, f"{path}?{query}&", body, token=None, headers=[cookie])
        return http.call(method, f"{path}?{query}&", body, token=token)

    call.way = request.param
    return call


def test_the_view_token_opens_every_view_and_none_shows_a_token(bringing):
    for path in VIEWS:
        reply = bringing(VIEW, "GET", path)
        assert (reply.status, reply.headers["Cache-Control"]) == (200, "no-store"), path
        assert TOKEN not in f"{reply.headers}{reply.body}"
        assert VIEW.encode() not in reply.body
        assert bringing(view_token("another run's"), "GET", path).error == (401, "unauthorized")


def test_the_view_token_can_neither_push_nor_read_weights(bringing, http):
    posts = ["flush", "checkpoints", "epochs/1/review", *(f"workers/a/{one}" for one in ("join", "beat", "failure"))]
    replies = [
        bringing(VIEW, "POST", "/v1/updates", body_of(floats(1, 1, 1, 1))),
        *(bringing(VIEW, "POST", f"/v1/{path}") for path in posts),
        *(bringing(VIEW, "GET", f"/v1/{path}") for path in ("weights", "snapshot", "epochs/1/weights")),
    ]
    assert {reply.error for reply in replies} == {(403, "view_only")}
    status = http.status()
    assert (status["version"], status["closed"], status["workers"], status["events"]) == (0, False, [], [])


def test_the_runs_token_counts_only_in_the_header(bringing):
    for path in ("/", "/v1/snapshot"):
        reply = bringing(TOKEN, "GET", path)
        assert (reply.status, reply.headers["Set-Cookie"]) == (200 if bringing.way == "header" else 401, None)


def test_the_link_leaves_a_cookie_for_this_port_and_clears_out_the_oldest(http):
    link = http.server.dashboard_url
    assert link == f"http://127.0.0.1:{http.port}/?token={VIEW}"
    old = "; ".join(["_xsrf=1", *(f"sparktrain-{port}=x" for port in range(1, MAX_COOKIES + 2))])
    fresh, *cleared = http.get(f"/?token={VIEW}&", token=None, headers=[f"Cookie: {old}"]).headers.get_all("Set-Cookie")
    assert fresh == f"sparktrain-{http.port}={VIEW}; HttpOnly; SameSite=Lax"
    assert [one.partition(";")[0] for one in cleared] == ["sparktrain-1=", "sparktrain-2="]
