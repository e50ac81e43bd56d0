"""The OpenAPI document, from the declarations in `protocol`."""

import typing
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

import sparktrain
from sparktrain.protocol import messages
from sparktrain.protocol.followers import After, Sliced
from sparktrain.protocol.messages import fields_of
from sparktrain.protocol.replies import ErrorReply, Waiting
from sparktrain.protocol.routes import JSON, SAFETENSORS, Route

Schema = dict[str, Any]

_REF = "#/components/schemas/{name}"
_LIMITS: dict[Any, Schema] = {
    str: {"maxLength": messages.MAX_TEXT},
    int: {"minimum": 0, "exclusiveMaximum": messages.MAX_NUMBER},
}
_SECURITY = {"anyone": [], "view_token": ["token", "viewToken", "link"], "token": ["token"]}


def document(routes: list[Route]) -> Schema:
    return {
        "openapi": "3.1.0",
        "info": {"title": "sparktrain weight server", "version": sparktrain.__version__},
        "servers": [{"url": "."}],  # Beside this document, and so right behind a proxy's prefix too.
        "paths": {route.path: {route.method.lower(): _operation(route)} for route in routes},
        "components": {
            "schemas": _schemas({*_dataclasses_in([ErrorReply, Waiting, *(route.reply for route in routes)])}),
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": "The run's token."},
                "viewToken": {"type": "http", "scheme": "bearer", "description": "From the dashboard's link."},
                "link": {"type": "apiKey", "in": "query", "name": "token", "description": "The view token only."},
            },
        },
    }


def _operation(route: Route) -> Schema:
    replies = _weights_replies(route) if route.weights else {"200": _reply("Done.", route.reply)}
    operation: Schema = {
        "operationId": route.name,
        "summary": route.summary,
        "security": [{scheme: []} for scheme in _SECURITY[route.access]],
        "parameters": [
            {"name": name, "in": "path" if f"{{{name}}}" in route.path else "query"}
            | _field(field, required=field.required and kind is not route.optional)
            for kind in route.takes
            if route.internal or kind not in (Sliced, After)
            for name, field in fields_of(kind).items()
        ],
        "responses": replies | {"default": _reply("Refused. The weights are as they were.", ErrorReply)},
    }
    if route.internal:
        operation["x-internal"] = True
    if route.body:
        content: Schema = {SAFETENSORS: {}}
        operation["requestBody"] = {"description": route.body, "required": route.needs_body, "content": content}
    return operation


def _weights_replies(route: Route) -> Schema:
    headers = {messages.VERSION_HEADER: {"required": True, "schema": {"type": "integer"}}}
    headers[messages.KEYFRAME_HEADER] = {"required": False, "schema": {"type": "integer"}}
    for name, field in fields_of(messages.Guidance).items():
        headers[messages.GUIDANCE_HEADERS[name]] = _field(field, required=field.required)
    replies = {
        200: _reply("The weights, as a safetensors file.", SAFETENSORS) | {"headers": headers},
        202: _reply("It is not this worker's turn. Pull until it is.", Waiting),
        204: {"description": "`base` is still the newest version.", "headers": headers},
    }
    return {str(status): replies[status] for status in route.weights}


def _field(field: messages.FieldSpec, *, required: bool) -> Schema:
    schema = {"type": "string"} | msgspec.json.schema(field.type) | _LIMITS.get(field.type, {})
    return {"required": required, "description": field.description, "schema": schema}


def _reply(description: str, kind: type | str) -> Schema:
    content = {kind: {}} if isinstance(kind, str) else {JSON: {"schema": {"$ref": _REF.format(name=kind.__name__)}}}
    return {"description": description, "content": content}


def _schemas(kinds: set[Any]) -> Schema:
    _, schemas = msgspec.json.schema_components(kinds, ref_template=_REF)
    for kind in kinds:
        schema = schemas[kind.__name__]
        for name, field in fields_of(kind).items():
            if field.description:
                schema["properties"][name]["description"] = field.description
        if kind is not ErrorReply:  # The server sends every key, also those that have a default.
            schema["required"] = list(schema["properties"])
    schemas[ErrorReply.__name__]["properties"]["code"]["examples"] = sorted(messages.STATUS_OF)
    return schemas


def _dataclasses_in(types: Iterable[Any]) -> Iterator[Any]:
    for one in types:
        if hasattr(one, "__dataclass_fields__"):
            yield one
            yield from _dataclasses_in(field.type for field in fields_of(one).values())
        else:
            yield from _dataclasses_in(typing.get_args(one))
