"""The model, and the callbacks that save it and show it in TensorBoard."""

import importlib.util
import math
import time
from pathlib import Path

import keras
import saves
from saves import Config

from sparktrain.errors import DivergenceError

CELLS = {"lstm": keras.layers.LSTM, "gru": keras.layers.GRU, "rnn": keras.layers.SimpleRNN}
EMBEDDING = 64
SAVE_SECONDS = 30


def build(config: Config, learning_rate: float) -> keras.Model:
    """It gives, after each character of a row, the logits of the next."""
    kinds, cell = len(config.vocabulary), CELLS[config.model]
    layers = [
        keras.Input((config.seq_length,), dtype="int32"),
        keras.layers.Embedding(kinds, EMBEDDING),
        *(cell(config.rnn_size, return_sequences=True) for _ in range(config.num_layers)),
        keras.layers.Dense(kinds),
    ]
    model = keras.Sequential(layers, name="char_rnn")
    optimizer = keras.optimizers.Adam(learning_rate, global_clipnorm=5.0)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


class CountEpochs(keras.callbacks.Callback):
    def __init__(self, config: Config, folder: Path, uncounted: int) -> None:
        """`uncounted` epochs came before the one that this fit calls 0."""
        super().__init__()
        self.config, self.folder, self.uncounted = config, folder, uncounted

    def on_train_begin(self, logs: dict | None = None) -> None:
        self.config.write(self.folder)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self.config.epochs_done = self.uncounted + epoch + 1
        self.config.write(self.folder)


class SaveEpochs(CountEpochs):
    def on_train_begin(self, logs: dict | None = None) -> None:
        saves.save_model(self.model, self.folder)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        saves.save_model(self.model, self.folder)
        super().on_epoch_end(epoch)


class SaveOften(SaveEpochs):
    """For one process, where callbacks also see each batch."""

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self.saved = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        if not math.isfinite(logs["loss"]):
            raise DivergenceError("The loss is no longer finite; the last save is intact. Lower --learning_rate.")
        if time.monotonic() - self.saved > SAVE_SECONDS:
            saves.save_model(self.model, self.folder)
            self.saved = time.monotonic()


def tensorboard(log_dir: Path, name: str) -> list[keras.callbacks.Callback]:
    if not importlib.util.find_spec("tensorboard"):
        print(f"Nothing is logged to {log_dir}: pip install tensorboard for that", flush=True)
        return []
    return [keras.callbacks.TensorBoard(str(log_dir / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"), histogram_freq=1)]
