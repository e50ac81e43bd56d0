"""Every released name, argument, flag and route is a line of public-surface.txt, unless it is marked internal."""

import argparse
import importlib
import inspect
from dataclasses import fields
from pathlib import Path

import pytest

import sparktrain
from sparktrain import cli
from sparktrain.monitoring.report import Report, WorkerReport
from tests.support.server import serving

LISTED = Path(__file__).parent / "stored" / "public-surface.txt"
MODULES = ["", ".errors", ".layers", ".ml", ".nodes", ".optimizers"]


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("sparktrain")


def arguments(name, function):
    for index, one in enumerate(inspect.signature(function).parameters.values()):
        position = f" at {index}" if one.kind is one.POSITIONAL_OR_KEYWORD else ""
        if one.name != "self":
            yield f"{name}({one.name}){position}{' required' if one.default is one.empty else ''}"


def members(name, kind):
    if is_ours(kind.__init__):
        yield from arguments(name, kind.__init__)
    for base in kind.__mro__[1:]:
        if issubclass(kind, Exception) and issubclass(base, Exception):
            yield f"{name} is a {base.__name__}"
    for member in {key for base in kind.__mro__ if is_ours(base) for key in vars(base) if not key.startswith("_")}:
        yield f"{name}.{member}"
        if inspect.isfunction(found := inspect.getattr_static(kind, member)):
            yield from arguments(f"{name}.{member}", found)


def python_names():
    for module in (importlib.import_module(sparktrain.__name__ + suffix) for suffix in MODULES):
        defined = [key for key, one in vars(module).items() if getattr(one, "__module__", None) == module.__name__]
        for key in getattr(module, "__all__", None) or [key for key in defined if not key.startswith("_")]:
            thing, name = getattr(module, key), f"{module.__name__}.{key}"
            yield name
            yield from members(name, thing) if inspect.isclass(thing) else arguments(name, thing)
    yield from arguments("report.to_html", Report.to_html)
    yield from (f"report.{one.name}" for one in fields(Report))
    yield from (f"report.workers.{one.name}" for one in fields(WorkerReport))


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        else:
            yield from (f"{parser.prog} {word}" for word in action.option_strings or [action.metavar])


def keys(schema, document, path=""):
    if "$ref" in schema:
        yield from keys(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]], document, path)
    for part in [*schema.get("anyOf", []), *schema.get("oneOf", []), *filter(None, [schema.get("items")])]:
        yield from keys(part, document, path)
    for key, part in schema.get("properties", {}).items():
        yield path + key
        yield from keys(part, document, f"{path}{key}.")


def routes():
    """From the OpenAPI document, which tests/server/test_openapi.py holds to what the server does."""
    with serving() as http:
        document = http.get("/openapi.json").json
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            if "x-internal" in operation:
                continue
            yield (route := f"{method.upper()} {path}")
            yield from (f"{route} ?{one['name']}{' required' * one['required']}" for one in operation["parameters"])
            reply = operation["responses"]["200"].get("content", {}).get("application/json", {})
            yield from (f"{route} -> {key}" for key in keys(reply.get("schema", {}), document))


@pytest.fixture(scope="module")
def surface():
    return {*python_names(), *flags(cli._parser()), *routes()}


def test_nothing_that_was_released_has_gone(surface):
    assert sorted(set(LISTED.read_text().splitlines()) - surface) == []


def test_whatever_is_public_is_listed(surface):
    assert sorted(surface - set(LISTED.read_text().splitlines())) == []
