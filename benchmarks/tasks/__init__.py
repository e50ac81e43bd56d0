"""The problems of the convergence suite. The defaults are chosen on `SEARCH`, and never on `HELD_OUT`."""

from benchmarks.tasks import language, pictures, pretrained, tabular
from benchmarks.tasks.task import Task

__all__ = ["HELD_OUT", "SEARCH", "TASKS", "Task"]

SEARCH = {
    "transformer": language.transformer,
    "pairs": language.pairs,
    "text": language.text,
    "rnn": language.rnn,
    "mlp": pictures.mlp,
    "hot": pictures.hot,
    "resnet": pictures.resnet,
    "autoencoder": pictures.autoencoder,
    "short-adam": pictures.short_adam,
    "short-sgd": pictures.short_sgd,
    "clicks": tabular.clicks,
    "lstm": tabular.lstm,
}
HELD_OUT = {
    "cosine": language.cosine,
    "attention": pictures.attention,
    "cnn": pictures.cnn,
    "forecaster": tabular.forecaster,
    "ratings": tabular.ratings,
    "pretrained": pretrained.minilm,
}
TASKS = SEARCH | HELD_OUT
