import json

import numpy as np
import pytest

from sparktrain.protocol.layout import Layout
from tests.support.server import floats, model, normalized

LAYOUT = model(floats(1, 2)).layout


def test_a_layout_survives_json():
    layout = normalized().layout
    assert Layout.from_json(json.loads(json.dumps(layout.to_json()))) == layout


def test_renaming_or_freezing_does_not_make_another_model():
    assert LAYOUT.difference(model(("fixed", floats(1, 2)), name="other").layout) is None


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (model(floats(1, 2), layers=("Conv1D",)), "layer 0 is Conv1D there and Dense here"),
        (model(floats(1, 2), layers=("Dense", "Dropout")), "layer 1 is Dropout there and missing here"),
        (model(floats(1, 2), floats(3)), "it has 2 weights, and this model has 1"),
        (model(floats(1, 2, 3)), "is float32[3] there and float32[2] here"),
        (model(np.ones(2)), "is float64[2] there and float32[2] here"),
    ],
)
def test_another_model_is_told_by_its_first_difference(other, difference):
    assert difference in LAYOUT.difference(other.layout)


def test_only_merged_weights_have_to_be_finite():
    start = model(("fixed", floats(-np.inf)), floats(1), ("variance", floats(np.nan)))
    assert start.layout.first_non_finite(start.weights).key == "2"
