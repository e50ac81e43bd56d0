import pytest

from sparktrain import SparkModel
from sparktrain.errors import DataError
from sparktrain.ml import KerasEstimator, KerasModel, messages
from tests.support import task


@pytest.mark.parametrize(
    ("raised", "shown"),
    [
        ('Pass handle_invalid="skip". Lower num_workers.', 'Pass handleInvalid="skip". Lower numWorkers.'),
        ("No 'my batch_size col'. Set label_col.", "No 'my batch_size col'. Set labelCol."),
        ("It failed with ValueError: bad memory_budget", "It failed with ValueError: bad memory_budget"),
        ("Make features_col, or x, a dict.", "Make featuresCol a dict."),
        (
            "No 'label_col' in /a/batch_size; it has batch_size, bind_host.\nSet label_col.",
            "No 'label_col' in /a/batch_size; it has batch_size, bind_host.\nSet labelCol.",
        ),
        ("It has 2 inputs (a, batch_size). Set features_col.", "It has 2 inputs (a, batch_size). Set featuresCol."),
        (
            "Lower memory_budget or batch_size.",
            "Lower memory_budget or batchSize.\nA Spark ML stage has no memory_budget; SparkModel does.",
        ),
    ],
)
def test_advice_names_params_but_the_users_words_are_kept(raised, shown):
    assert messages.in_params(raised) == shown


def test_every_name_that_it_gives_is_a_param():
    assert all(map(KerasEstimator().hasParam, messages.PARAMS.values()))


def test_fit_and_transform_both_give_it(monkeypatch):
    class Frame:
        sparkSession, columns = None, ()

    def fail(*_, **__):
        raise DataError("Set features_col.")

    monkeypatch.setattr(SparkModel, "fit", fail)
    monkeypatch.setattr(SparkModel, "predict", fail)
    monkeypatch.setattr("sparktrain.ml.columns.derive", lambda *_: {})
    for call in (KerasEstimator(model=task.classifier()).fit, KerasModel(model=task.classifier()).transform):
        with pytest.raises(DataError, match=r"^Set featuresCol\.$"):
            call(Frame())
