"""A request to one of the product's Flask apps, with no socket."""

from __future__ import annotations

import contextlib
import io
from types import SimpleNamespace
from typing import Any

from werkzeug.datastructures import Headers


def answer(app: Any, token: str, method: str, target: str, body: bytes) -> Reply:
    reply, (path, _, query) = Reply(), target.partition("?")
    environ = {
        "REQUEST_METHOD": method,
        "PATH_INFO": path,
        "QUERY_STRING": query,
        "CONTENT_LENGTH": str(len(body)),
        "HTTP_HOST": "server",
        "HTTP_AUTHORIZATION": f"Bearer {token}",
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(body),
        "gunicorn.socket": SimpleNamespace(settimeout=lambda _: None, send=reply.write, recv_into=lambda _: 0),
    }
    with contextlib.closing(app(environ, reply.start)) as pieces:
        reply.writelines(pieces)
    reply.length = reply.tell()
    reply.seek(0)
    return reply


class Reply(io.BytesIO):
    length = 0

    def start(self, status: str, headers: list[tuple[str, str]]) -> None:
        self.status, self.reason, self.headers = int(status[:3]), status[4:], Headers(headers)
