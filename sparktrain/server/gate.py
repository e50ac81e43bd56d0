"""What every request passes on its way in and out: its token's check, its route's parsing, and the form of errors."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from flask import Flask, Response, g, jsonify, request
from flask.json.provider import DefaultJSONProvider
from werkzeug.exceptions import HTTPException

from sparktrain.monitoring import dashboard
from sparktrain.monitoring.monitor import Monitor
from sparktrain.protocol import messages
from sparktrain.protocol.messages import Refusal, from_query
from sparktrain.protocol.replies import Empty, ErrorReply
from sparktrain.protocol.routes import HTML, JSON, Route
from sparktrain.server.access import Access
from sparktrain.server.transfer import Connection
from sparktrain.server.updates import UpdateQueue
from sparktrain.state.run import RunState


def handles(route: Route, *, parse: bool = True) -> Callable[[Any], Any]:
    """Marks the method that serves `route`. With `parse`, its arguments are the messages that the route takes.

    It returns the route's reply, a Response, or None for an empty reply.
    """

    def mark(method: Any) -> Any:
        method.route, method.parse = route, parse
        return method

    return mark


@contextlib.contextmanager
def admit_push(
    route: Route, monitor: Monitor, queue: UpdateQueue, reject: Callable[[RunState, str | None, Refusal], None]
) -> Iterator[list[Any]]:
    """Gives a push's messages, and makes a flush wait for it. `reject` counts its refusal, also one for a bad field."""
    parsed: list[Any] = []
    try:
        monitor.state.check_open()
        parsed = _parse(route)
        with queue.arriving():
            monitor.queued(queue.depth)
            yield parsed
    except Refusal as refusal:
        if refusal.code != "busy":
            reject(monitor.state, parsed[0].worker if parsed else None, refusal)
        raise


def _parse(route: Route) -> list[Any]:
    query = request.args.to_dict() | {name: str(value) for name, value in (request.view_args or {}).items()}

    def left_out(kind: type) -> bool:
        return not any(field.required and name in query for name, field in messages.fields_of(kind).items())

    return [None if kind is route.optional and left_out(kind) else from_query(kind, query) for kind in route.takes]


def _serve(handler: Any, **_path: Any) -> Response:
    reply = handler(*_parse(handler.route)) if handler.parse else handler()
    return reply if isinstance(reply, Response) else jsonify(reply or Empty())


class _StrictJson(DefaultJSONProvider):
    def dumps(self, obj: Any, **kwargs: Any) -> str:
        return dashboard.to_json(obj)


def flask_app(owners: Iterable[object], access: Access, crowded: Callable[[], bool]) -> Flask:
    """An app that serves the marked methods of `owners`. `crowded` tells whether any request waits for a permit."""
    app = Flask(__name__, static_folder=None)
    app.debug = False  # Whatever FLASK_DEBUG says.
    app.json = _StrictJson(app)
    routes = app.config["ROUTES"] = {}
    for owner in owners:
        for _, handler in inspect.getmembers(owner, lambda member: hasattr(member, "route")):
            routes[handler.route.path] = route = handler.route
            rule = route.path.format(worker="<worker>", epoch="<int:epoch>")
            app.add_url_rule(rule, route.name, partial(_serve, handler), methods=[route.method])

    @app.before_request
    def admit() -> None:
        g.held = contextlib.ExitStack()  # What the request holds until its reply has been sent.
        g.connection = Connection(request.environ, request.content_length, crowded)
        g.trusted = access.check(request, routes.get(request.path))

    @app.after_request
    def release_when_sent(response: Response) -> Response:
        if not g.get("trusted"):  # It may be a browser, or a proxy on the way to one.
            response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
        response.call_on_close(g.held.close)
        response.call_on_close(g.connection.drain)
        return response

    @app.errorhandler(Refusal)
    def refused(refusal: Refusal) -> Response:
        response = jsonify(ErrorReply(refusal.code, refusal.message, refusal.tensor))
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

    return app
