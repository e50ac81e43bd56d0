import pytest

from sparktrain import SparkModel
from sparktrain.advice import Argument, marked
from sparktrain.errors import DataError
from sparktrain.ml import KerasEstimator, KerasModel, params
from tests.support import task

LABEL, BATCH = Argument("label_col"), Argument("batch_size")


@pytest.mark.parametrize(
    ("parts", "shown"),
    [
        (["Pass ", Argument('handle_invalid="skip"'), "."], 'Pass handleInvalid="skip".'),
        (["No 'my batch_size col'. Set ", LABEL, "."], "No 'my batch_size col'. Set labelCol."),
        (["ValueError: bad memory_budget. Set ", LABEL], "ValueError: bad memory_budget. Set labelCol"),
        (
            ["No 'label_col' in /a/batch_size; it has batch_size, bind_host.\nSet ", LABEL, "."],
            "No 'label_col' in /a/batch_size; it has batch_size, bind_host.\nSet labelCol.",
        ),
        (
            ["Lower ", Argument("memory_budget"), " or ", BATCH, "."],
            "Lower memory_budget or batchSize.\nA Spark ML stage has no memory_budget; SparkModel does.",
        ),
        (["It has no column num_workers or memory_budget."], "It has no column num_workers or memory_budget."),
        (marked("Lower `num_workers`."), "Lower numWorkers."),
        (marked('Pass `device="cpu"`.'), 'Pass device="cpu".'),
        (marked("Pass `shuffle=False`."), "Pass shuffle=False.\nA Spark ML stage has no shuffle; SparkModel does."),
    ],
)
def test_advice_names_params_but_the_users_words_are_kept(parts, shown):
    assert params.in_params(DataError(*parts)) == shown


def test_every_name_that_it_gives_is_a_param():
    assert all(map(KerasEstimator().hasParam, params.PARAM_NAMES.values()))


def test_fit_and_transform_both_give_it(monkeypatch):
    class Frame:
        sparkSession, columns = None, ()

    def fail(*_, **__):
        raise DataError("Set ", Argument("features_col"), ".")

    monkeypatch.setattr(SparkModel, "fit", fail)
    monkeypatch.setattr(SparkModel, "predict", fail)
    monkeypatch.setattr("sparktrain.ml.columns.derive", lambda *_: {})
    for call in (KerasEstimator(model=task.classifier()).fit, KerasModel(model=task.classifier()).transform):
        with pytest.raises(DataError, match=r"^Set featuresCol\.$"):
            call(Frame())
