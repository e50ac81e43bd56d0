"""Where both frameworks are installed, what is Keras's either works for a TorchModel or is refused by name."""

import pytest

from tests.support import drivers

pytestmark = pytest.mark.slow

SCRIPT = """
import keras, pytest, torch
from sparktrain import SparkTrainError, TorchModel, cli
from sparktrain.ml import KerasEstimator, KerasModel
from tests.pytorch.test_callbacks import LOSSES, begun, go_on

class Stopping(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = logs["loss"] < 0.6

class Saving(keras.callbacks.ModelCheckpoint):
    pass

def epochs_under(callback):
    go_on(hooks := begun(callback)[1], len(LOSSES))
    hooks.runner.end()
    return hooks.done

seen = []
assert epochs_under(Stopping()) == 2
assert epochs_under(keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs["loss"]))) == 6
assert epochs_under(keras.callbacks.CSVLogger("log.csv")) == epochs_under(keras.callbacks.TerminateOnNaN()) == 6
assert seen == LOSSES == [float(line.split(",")[1]) for line in open("log.csv").readlines()[1:]]
for callback in (keras.callbacks.EarlyStopping(), keras.callbacks.ReduceLROnPlateau(), Saving("best.keras")):
    with pytest.raises(SparkTrainError, match=f"{type(callback).__name__} needs a Keras model"):
        begun(callback)
with pytest.raises(SparkTrainError, match="on_train_batch_end would never be called"):
    begun(keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None))

model = TorchModel(torch.nn.Linear(1, 1), optimizer=lambda m: torch.optim.SGD(m.parameters()))
for stage in (KerasEstimator, KerasModel):
    for value in (model, model.module):
        with pytest.raises(SparkTrainError, match="A Spark ML stage takes only Keras models"):
            stage(model=value)

with open("model.py", "w") as file:
    file.write("import __main__\\ndef build(): return __main__.model")
assert cli.main(["train", "--model", "model.py:build", "--data", "rows.csv", "--output", "net.keras"]) == 1
"""


def test_keras_callbacks_stages_and_files_with_a_torch_model(tmp_path):
    python = drivers.environment(tmp_path / "environment", without=["tensorflow"], plus="torch")
    variables = drivers.variables(tmp_path, KERAS_BACKEND="torch", PYTHONPATH=drivers.ROOT)
    printed = drivers.run([python, "-c", SCRIPT], tmp_path / "log", cwd=tmp_path, env=variables)
    assert "returns a TorchModel, so --output must end in .safetensors" in printed
