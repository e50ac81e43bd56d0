"""What every request passes on its way in and out: the check of its token, and the form of errors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from flask import Flask, Response, g, jsonify, request
from flask.json.provider import DefaultJSONProvider
from werkzeug.exceptions import HTTPException

from sparktrain.monitoring import dashboard
from sparktrain.protocol import messages
from sparktrain.protocol.messages import Refusal
from sparktrain.server.access import Access
from sparktrain.server.transfer import Connection

JSON, HTML = "application/json", "text/html"


class _StrictJson(DefaultJSONProvider):
    def dumps(self, obj: Any, **kwargs: Any) -> str:
        return dashboard.to_json(obj, sort_keys=True)


def install(app: Flask, access: Access, crowded: Callable[[], bool]) -> None:
    app.json = _StrictJson(app)

    @app.before_request
    def admit() -> None:
        g.held = contextlib.ExitStack()  # What the request holds until its reply has been sent.
        g.connection = Connection(request.environ, request.content_length, crowded)
        g.trusted = access.check(request)

    @app.after_request
    def release_when_sent(response: Response) -> Response:
        if not g.get("trusted"):  # It may be a browser, or a proxy on the way to one.
            response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
        response.call_on_close(g.held.close)
        response.call_on_close(g.connection.drain)
        return response

    @app.errorhandler(Refusal)
    def refused(refusal: Refusal) -> Response:
        response = jsonify(code=refusal.code, message=refusal.message, tensor=refusal.tensor)
        if request.path == "/" and request.accept_mimetypes.best_match([JSON, HTML]) == HTML:
            response = Response(dashboard.refusal(refusal.message), mimetype=HTML)
        response.status_code = messages.STATUS_OF[refusal.code]
        if refusal.code == "busy":
            response.headers["Retry-After"] = "1"
        elif refusal.code == "unauthorized":
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    @app.errorhandler(HTTPException)
    def failed(error: HTTPException) -> tuple[Response, int, dict[str, str]]:
        cause = getattr(error, "original_exception", None)
        message = repr(cause) if cause else error.description
        headers = {name: value for name, value in error.get_headers() if name != "Content-Type"}
        return jsonify(code=error.name.lower().replace(" ", "_"), message=message), error.code or 500, headers
