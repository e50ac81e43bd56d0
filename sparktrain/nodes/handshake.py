"""What all nodes of a run must agree on, as JSON, and the words for where two of them do not."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from sparktrain import checks
from sparktrain.errors import SettingError
from sparktrain.framework.handle import ModelHandle
from sparktrain.protocol.layout import Layout
from sparktrain.settings import Schedule, Training

Handshake = dict[str, Any]

MOST_NAMED = 3
# These differ between two builds of one model: names are numbered, seeds are drawn, and code knows its own path.
_INCIDENTAL = frozenset({"name", "seed", "shared_object_id", "module", "build_config", "code", "closure", "defaults"})
_MISSING = object()


def handshake_of(
    model: ModelHandle, workers: int, training: Training, schedule: Schedule, must_match: Any
) -> Handshake:
    settings = {
        "num_workers": workers,
        **{name: getattr(schedule, name) for name in ("epochs", "batch_size", "shuffle")},
        # Only where it is set, since earlier releases have stored handshakes without it.
        **({"steps_per_epoch": schedule.steps_per_epoch} if schedule.steps_per_epoch else {}),
        "optimizer": repr(training.optimizer),
        "mode": "synchronous" if training.synchronous else "asynchronous",
        "frequency": training.frequency,
        "max_staleness": training.max_staleness,
        "scale_learning_rate": training.scale_learning_rate,
        "schedule_steps": training.schedule_steps,
        "seed": training.seed,
    }
    described, layout = model.description(), model.layout()
    described["frozen weights"] = [weight.key for weight in layout.weights if weight.role == "fixed"]
    handshake = {"must_match": _checked(must_match), "settings": settings, "layout": layout.to_json()}
    return json.loads(json.dumps(handshake | {"model": _essence(described)}))


def difference(here: Handshake, there: Handshake) -> str | None:
    """The most telling ways in which two nodes differ, or None."""
    found = [text for part in ("must_match", "settings") for text in _differences("", here[part], there[part])]
    if not found:  # Otherwise that is likely to be why the models differ.
        if structure := Layout.from_json(here["layout"]).difference(Layout.from_json(there["layout"])):
            return f"the model differs: {structure}"
        found = [f"the model's {text}" for text in _differences("", here["model"], there["model"])]
    return "; ".join(found[:MOST_NAMED]) or None


def must_match_difference(here: Mapping[str, Any], there: Mapping[str, Any]) -> str | None:
    return "; ".join(list(_differences("", here, there))[:MOST_NAMED]) or None


def upgraded(stored: Handshake, here: Handshake) -> Handshake:
    """A stored handshake as the same script would make it now, so that a new default or setting is no difference.

    One with no schedule_steps is from when the default frequency was "epoch" and schedules counted a worker's steps.
    """
    if "schedule_steps" in stored["settings"]:
        return stored
    settings = stored["settings"] | {"schedule_steps": "worker"}
    for name, former_default in {"frequency": "epoch", "schedule_steps": "worker"}.items():
        if settings[name] == former_default and here["settings"].get(name) == "auto":
            settings[name] = "auto"
    return stored | {"settings": settings}


def _checked(must_match: Any) -> Any:
    if not (isinstance(must_match, Mapping | None) and all(isinstance(name, str) for name in must_match or ())):
        raise checks.refuse("must_match", must_match, "a dict from names to values")
    for name, value in (must_match or {}).items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise SettingError(f"must_match[{name!r}] must be strings, numbers, lists or dicts: {error}.") from None
    return dict(must_match or {})


def _essence(value: Any) -> Any:
    if isinstance(value, Mapping):
        if "layers" in value:  # A nested model, whose wiring is by name. Its layers are described one by one.
            return None
        if isinstance(value.get("config"), Mapping):
            value = {"class": value.get("class_name"), **value["config"]}
        return {str(name): _essence(item) for name, item in value.items() if name not in _INCIDENTAL}
    if isinstance(value, list | tuple):
        return list(map(_essence, value))
    if isinstance(value, float):
        return float(f"{value:.6g}") if abs(value) < float("inf") else str(value)  # Keras rounds some to float32.
    return value if isinstance(value, str | int | None) else type(value).__name__


def _differences(name: str, here: Any, there: Any) -> Iterator[str]:
    if here == there:
        return
    if isinstance(here, dict) and isinstance(there, dict):
        for key in here | there:
            yield from _differences(f"{name} {key}".strip(), here.get(key, _MISSING), there.get(key, _MISSING))
    elif isinstance(here, list) and isinstance(there, list) and max(len(here), len(there)) > MOST_NAMED:
        pairs = zip([*here, _MISSING], [*there, _MISSING], strict=False)
        at, (mine, theirs) = next((at, pair) for at, pair in enumerate(pairs) if pair[0] != pair[1])
        sizes = f" ({len(there)} entries there, {len(here)} here)" if len(here) != len(there) else ""
        yield f"{name}[{at}] is {_shown(theirs)} there and {_shown(mine)} here{sizes}"
    else:
        yield f"{name} is {_shown(there)} there and {_shown(here)} here"


def _shown(value: Any) -> str:
    text = "missing" if value is _MISSING else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
