"""The dashboard as one HTML document with everything inside. The live page and a saved report differ only in data."""

import base64
import functools
import hashlib
import html
import importlib.resources
import json
import math
import string
from collections.abc import Callable, Iterable, Mapping
from typing import Any

MAX_EPOCH_POINTS = 400
MAX_CURVES = 32
STYLES = ("uplot/uPlot.min.css", "dashboard.css")
SCRIPTS = ("uplot/uPlot.iife.min.js", "text.js", "lists.js", "charts.js", "summary.js", "dashboard.js")


def render(data: str) -> str:
    """The page around the JSON of `/dashboard.json`. Only `data` holds users' text, and no tag can form in it."""
    before, _, after = _shell().partition("$data")
    return before + data.replace("<", "\\u003c") + after


def refusal(message: str) -> str:
    """The page that a browser gets when it is refused the dashboard."""
    style = _read("dashboard.css")
    policy = f"default-src 'none'; style-src {_hash(style)}; img-src data:"
    return string.Template(_read("refusal.html")).substitute(policy=policy, style=style, message=html.escape(message))


def to_json(value: Any) -> str:
    """Strict JSON with sorted keys: what is NaN or infinite becomes null."""
    import msgspec  # Here, because executors import this module with the report, and need not have it.

    try:
        return msgspec.json.encode(value, enc_hook=float, order="sorted").decode()  # The hook is for NumPy's floats.
    except UnicodeEncodeError:  # Users' names can hold half a surrogate pair, which only an escape can spell.
        plain = json.loads(json.dumps(value, default=vars), parse_constant=lambda _: None)
        return json.dumps(plain, separators=(",", ":"), sort_keys=True)


def curves(epochs: Iterable[int], metrics_of: Callable[[int], Mapping[str, float]]) -> dict[str, Any]:
    """The history as a column per metric. Of a long one, it takes evenly spaced epochs, and the last."""
    known = sorted(epochs)
    # A power of two, so that the points stay put while the history grows.
    stride = 2 ** math.ceil(math.log2(max(1, len(known) / MAX_EPOCH_POINTS)))
    chosen = sorted({*known[::stride], *known[-1:]})
    points = [metrics_of(epoch) for epoch in chosen]
    names = sorted({name for point in points for name in point}, key=_importance)[:MAX_CURVES]
    return {"epoch": chosen, "metrics": {name: [point.get(name) for point in points] for name in names}}


def _importance(name: str) -> tuple[bool, bool, str, bool]:
    base = name.removeprefix("val_")
    return base != "loss", base == "learning_rate", base, base != name


@functools.cache
def _shell() -> str:
    style, script = ("\n".join(map(_read, names)) for names in (STYLES, SCRIPTS))
    script = f"/*! uPlot's licence:\n{_read('uplot/LICENSE')}*/\n{script}"
    # Nothing but this very code may run, and it can reach nothing but its own server.
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    return string.Template(_read("dashboard.html")).safe_substitute(policy=policy, style=style, script=script)


def _read(name: str) -> str:
    # Through importlib, because the package may be in a zip file, as with spark-submit --py-files.
    file = importlib.resources.files("sparktrain.monitoring").joinpath(f"static/{name}")
    return file.read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
