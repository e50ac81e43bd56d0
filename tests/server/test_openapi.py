"""Holds /openapi.json, and the curl lines in the docs, to what the server really does."""

import copy
import os
import re
import subprocess
from pathlib import Path

import jsonschema
import openapi_spec_validator
import pytest
import safetensors.numpy

import sparktrain
from sparktrain.certificates import view_token
from sparktrain.server.app import create_app
from sparktrain.state.plan import BarrierPlan
from tests.support.server import TOKEN, Run, body_of, floats, serving
from tests.support.tables import rows_of, with_tables

DELTA = body_of(floats(1, 1, 1, 1), metadata={"metrics": '{"loss": 0.4}'})
IDS, ROWS = (safetensors.numpy.save(some) for some in ({"0/ids": rows_of([1], 0)["0/ids"]}, rows_of([1], 0)))
FIELDS = {"worker": "a", "generation": 1, "seq": 1, "base": 0, "rows": 10, "epoch": 1, "version": 1, "reason": "nan"}
FIELDS |= {"process": "p", "digest": "d", "slots": 1}


@pytest.fixture(scope="module")
def bare():
    with serving() as http:
        yield http


@pytest.fixture(scope="module")
def document(bare):
    return bare.get("/openapi.json").json


def operations(document):
    return [(method.upper(), path, one) for path, item in document["paths"].items() for method, one in item.items()]


def test_it_is_valid_and_has_exactly_the_servers_routes(document):
    openapi_spec_validator.validate(document)
    real = {
        (method, re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule))
        for rule in create_app(Run().state, TOKEN).url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
    }
    assert {(method, path) for method, path, _ in operations(document)} == real


def test_it_says_who_may_call_each_route_and_what_each_needs(bare, document):
    for method, template, operation in operations(document):
        path, schemes = template.format(**FIELDS), {name for one in operation["security"] for name in one}
        assert (bare.call(method, path, token=None).status == 200) == (not schemes), path
        assert (bare.call(method, path, token=view_token(TOKEN)).status == 200) == (schemes != {"token"}), path

        query = [one for one in operation["parameters"] if one["in"] == "query"]
        needed = {one["name"]: FIELDS[one["name"]] for one in query if one["required"]}
        for name in needed:
            fields = {key: value for key, value in needed.items() if key != name}
            assert bare.call(method, path, **fields).json["message"] == f"the field {name} is missing"
        for name in (one["name"] for one in query if one["schema"]["type"] != "string"):
            fields = needed | {name: "x"} | ({"worker": "a"} if path == "/v1/weights" else {})
            assert bare.call(method, path, **fields).json["message"].startswith(f"{name} must be"), (path, name)


def test_real_replies_fit_their_schemas_key_for_key(document):
    components = copy.deepcopy(document["components"])
    for schema in components["schemas"].values():
        schema["additionalProperties"] = False
    by_name = {one["operationId"]: (method, path, one) for method, path, one in operations(document)}
    first = ["status", "tensors", "join", "beat", "push", "pull", "epochWeights", "review", "failure", "checkpointed"]
    first += ["prefetch", "pushRows"]  # Before an outcome closes the run.
    bodies = {"push": DELTA, "prefetch": IDS, "pushRows": ROWS}

    with serving(with_tables(), epochs=2, barrier_plan=BarrierPlan(lockstep=False)) as http:
        for name in [*first, *by_name]:  # The second time, several are refused.
            method, path, operation = by_name[name]
            fields = {one["name"]: FIELDS[one["name"]] for one in operation["parameters"] if one["name"] in FIELDS}
            fields |= {"version": sparktrain.__version__} if name in ("join", "seat") else {}
            path = path.replace("{worker}/seat", "0/seat")  # Only the planned workers have one.
            reply = http.call(method, path.format(**FIELDS), bodies.get(name, b""), **fields)
            promised = operation["responses"]["default" if reply.status >= 400 else str(reply.status)]
            content = promised["content"][reply.headers.get_content_type()]
            assert all(reply.headers[key] for key, one in promised.get("headers", {}).items() if one.get("required"))
            if "schema" in content:
                jsonschema.validate(reply.json, content["schema"] | {"components": components})
        status = http.status()
        assert all(status[key] for key in ("workers", "events", "checkpoints", "metrics", "table_version"))


@pytest.mark.slow
def test_the_docs_have_a_curl_line_that_works_for_each_public_route(document, tmp_path):
    text = (Path(__file__).parents[2] / "docs/reference/http.md").read_text()
    script = "\n".join(block for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL) if "curl " in block)
    (tmp_path / "token").write_text(TOKEN)
    for name, body in {"delta": DELTA, "ids": IDS, "rows": ROWS}.items():
        (tmp_path / f"{name}.safetensors").write_bytes(body)
    curl = 'curl() { command curl -q -sS --fail --noproxy "*" -w "\\n=> %{method} %{url}\\n" "$@"; }\n'
    with serving(with_tables()) as http:
        script = script.replace("127.0.0.1:8000", f"127.0.0.1:{http.port}")
        environment = {"PATH": os.environ["PATH"]}
        done = subprocess.run(["bash", "-ec", curl + script], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        assert http.status()["pushes"]["applied"] == 1
    called = re.findall(r"^=> (\w+) http://[^/]+([^?\s]*)", done.stdout.decode(), re.MULTILINE)
    templates = {(method, re.sub(r"/(epoch|worker)s/\w+/", r"/\1s/{\1}/", path)) for method, path in called}
    assert templates == {(method, path) for method, path, one in operations(document) if "x-internal" not in one}
