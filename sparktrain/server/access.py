"""Who may do what. The run's token may do everything; the view token may look, but not at the weights."""

from __future__ import annotations

import hmac

from flask import Request, Response

from sparktrain.certificates import view_token
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.routes import Route

COOKIE_PREFIX = "sparktrain-"
MAX_COOKIES = 16


class Access:
    def __init__(self, token: str) -> None:
        self._token, self._view = token, view_token(token)

    def check(self, request: Request, route: Route | None) -> bool:
        """Raises Refusal, or returns whether the caller has the run's own token."""
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        bearer = bearer if scheme.lower() == "bearer" else ""
        # Only in that header, which no browser adds by itself. So no other site can make one push.
        if _same(bearer, self._token):
            return True
        if route and route.access == "anyone":
            return False
        offered = (bearer, request.args.get("token", ""), request.cookies.get(_cookie_name(request), ""))
        if any(_same(one, self._view) for one in offered):
            if not request.url_rule or (route and route.access == "view_token"):  # With no rule, it is a 404 or a 405.
                return False
            raise Refusal("view_only", "the dashboard's token can only look; this route needs the run's own")
        if request.path == "/":
            raise Refusal("unauthorized", _why_no_dashboard(offered=bearer or offered[1], remembered=offered[2]))
        raise Refusal("unauthorized", "send the run's token as 'Authorization: Bearer TOKEN'")

    def remember(self, request: Request, response: Response) -> None:
        """Let a browser that came by the link come back without it."""
        if not _same(request.args.get("token", ""), self._view):
            return
        name = _cookie_name(request)
        # With no path, the browser takes the page's own folder, which is right behind a proxy's prefix too.
        secure = hasattr(request.environ.get("gunicorn.socket"), "getpeercert")
        response.set_cookie(name, self._view, path=None, secure=secure, httponly=True, samesite="Lax")
        # A host's cookies go to all its ports, oldest first. Those of past runs would pile up until no request fits.
        others = [one for one in request.cookies if one.removeprefix(COOKIE_PREFIX).isdecimal() and one != name]
        for old in [one for one in others if one.startswith(COOKIE_PREFIX)][: 1 - MAX_COOKIES]:
            response.delete_cookie(old, path=None)


def _why_no_dashboard(*, offered: str, remembered: str) -> str:
    if offered:
        cause = "The token is wrong. It may be cut short, or belong to another run."
    elif remembered:
        cause = "The address has no token, and the one that this browser remembers belongs to an earlier run."
    else:
        cause = "The address has no token."
    return f"{cause} Open the whole link that this run printed after 'Dashboard:', with its ?token=."


def _cookie_name(request: Request) -> str:
    return f"{COOKIE_PREFIX}{request.environ['SERVER_PORT']}"


def _same(offered: str, token: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), token.encode())
