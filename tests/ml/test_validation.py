import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder

from sparktrain import SparkModel
from sparktrain.errors import DataError, SettingError
from sparktrain.ml import KerasEstimator
from tests.support import task

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_tmp")]


@pytest.fixture
def frame(spark):
    """The rows that are held out have wrong labels, so the more is learned, the worse their loss."""
    held = "hash(features) % 4 = 0"
    return task.frame(spark).selectExpr(
        "features", f"if({held}, (label + 1) % 4, label) as label", f"nullif({held}, false) as held"
    )


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_search_stops_early_with_the_best_weights_and_is_saved(frame, tmp_path, in_pipeline):
    estimator = KerasEstimator(model=task.classifier(), epochs=20, numWorkers=1, validationIndicatorCol="held")
    grid = ParamGridBuilder().addGrid(estimator.earlyStoppingPatience, [1, 2]).build()
    searched = Pipeline(stages=[estimator]) if in_pipeline else estimator
    evaluator = MulticlassClassificationEvaluator()
    CrossValidator(estimator=searched, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2).fit(frame).save(
        path := str(tmp_path / "search")
    )

    best = CrossValidatorModel.load(path).bestModel
    stage = best.stages[0] if in_pipeline else best
    losses = stage.history["val_loss"]
    assert (stage.getValidationIndicatorCol(), len(losses)) == ("held", 1 + stage.getEarlyStoppingPatience())
    assert np.argmin(losses) == 0
    assert SparkModel(stage.model).evaluate(frame.where("held"))["loss"] == pytest.approx(losses[0], rel=1e-4)
    assert task.keeps_up_with_keras(stage.model)


def test_patience_needs_a_boolean_column(frame):
    estimator = KerasEstimator(model=task.classifier(), earlyStoppingPatience=1)
    with pytest.raises(SettingError, match="needs validationIndicatorCol"):
        estimator.fit(frame)
    with pytest.raises(DataError, match="holds int, and validationIndicatorCol must be boolean"):
        estimator.setValidationIndicatorCol("label").fit(frame)
    with pytest.raises(DataError, match=r"Set validationIndicatorCol. Did you mean 'held'"):
        estimator.setValidationIndicatorCol("hled").fit(frame)
