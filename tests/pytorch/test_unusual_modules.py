"""Modules that do more than a stack of layers: each gives a plain loop's result, or is refused by name."""

import functools
import math
import pickle

import numpy as np
import pytest
import torch
import transformers
from pyspark import cloudpickle
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler

from sparktrain import EarlyStopping, SparkModel, SparkTrainError, TorchModel, settings
from sparktrain.data.arrays import Arrays
from sparktrain.model.frameworks import handle_of
from sparktrain.model.pytorch.optimizer import LocalOptimizer
from sparktrain.protocol.tensors import under

RNG = np.random.default_rng(0)
X, IDS = RNG.normal(size=(64, 4)).astype("float32"), RNG.integers(0, 9, (64, 4))
Y = (X[:, 0] > 0).astype("int64")


def sgd(module):
    groups = [{"params": [one], "weight_decay": getattr(one, "decay", 0)} for one in module.parameters()]
    return torch.optim.SGD(groups, 0.1)


def compiled(module, **more):
    return TorchModel(module, **{"loss": nn.CrossEntropyLoss(), "optimizer": sgd} | more)


def tried(model, x=X, y=Y):
    handle = handle_of(model)
    signature = handle.signature(Arrays((x, y), handle.several()).samples)
    handle.try_training(signature, saves=False)
    return handle, signature


def train_as_a_worker(model, x=X):
    handle, signature = tried(model, x)
    trainer = pickle.loads(cloudpickle.dumps(handle.pack())).trainer(signature, settings.training(), 16, 0)
    trainer.start(0, 4, {})
    trainer.train_on([[x[:48].copy(), Y[:48]], [x[48:].copy(), Y[48:]]], 64)
    handle.write(trainer.read() | under("weights", trainer.read_state(final=True)))


def plain_loop(module, x=X):
    optimizer = sgd(module)
    for rows, labels in zip(map(torch.clone, torch.tensor(x).split(16)), torch.tensor(Y).split(16), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(rows), labels).backward()
        optimizer.step()
    return module


def state(module):
    return dict(module.state_dict()) | dict(module.named_buffers())


def stack(change=lambda layer: None):
    change(first := nn.Linear(4, 4))
    return nn.Sequential(first, nn.Tanh(), nn.Linear(4, 2))


class Keeping(nn.Linear):
    """Training sets its buffer to `rule(module, x)`."""

    def __init__(self, start, rule, persistent=True):
        super().__init__(4, 2)
        self.rule = rule
        self.register_buffer("kept", None if start is None else torch.tensor(start), persistent=persistent)

    def forward(self, x):
        if self.training:
            self.kept = self.rule(self, x).detach()
        return super().forward(x)


class Queue(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        for name, start in {"rows": torch.zeros(7, 4), "at": 0, "steps": 0, "seen": 0.0, "begun": 0}.items():
            self.register_buffer(name, torch.as_tensor(start))

    def forward(self, x):
        if self.training:
            self.rows[self.at] = x[0]
            self.at.add_(1).remainder_(7), self.steps.add_(1), self.seen.add_(len(x)), self.begun.fill_(1)
        return super().forward(x)


class ActNorm(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.scale, self.called = nn.Parameter(torch.ones(4)), False
        self.register_buffer("begun", torch.tensor(False))

    def forward(self, x):
        if not (self.begun or self.called):
            self.scale.data.copy_(1 / (x.std(0) + 1e-6))
            self.called = bool(self.begun.fill_(True))
        return super().forward(self.scale * x)


class Extra(nn.Linear):
    def __init__(self, value, step=0):
        super().__init__(4, 2)
        self.value, self.step = value, step

    def get_extra_state(self):
        return self.value + 0

    def set_extra_state(self, value):
        self.value = value

    def forward(self, x):
        self.value = self.value + self.step
        return super().forward(x)


class InPlace(nn.Linear):
    def forward(self, x):
        x += self.weight[0]
        return super().forward(x)


def begun():
    (module := ActNorm())(torch.tensor(X))
    return module


def side_by_side(layer):
    """As cuDNN keeps the weights of an RNN."""
    whole = torch.rand(20)
    layer.weight, layer.bias = nn.Parameter(whole[:16].view(4, 4)), nn.Parameter(whole[16:])


EQUAL = {
    "an attribute of a parameter": lambda: stack(lambda layer: setattr(layer.weight, "decay", 1.0)),
    "one storage": lambda: stack(side_by_side),
    "weight_norm": lambda: stack(parametrizations.weight_norm),
    "spectral_norm": lambda: stack(parametrizations.spectral_norm),
    "orthogonal": lambda: stack(parametrizations.orthogonal),
    "the older spectral_norm": lambda: stack(nn.utils.spectral_norm),
    "pruned": lambda: stack(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(affine=False), nn.LazyLinear(2)),
    "a queue": Queue,
    "changes its input": lambda: InPlace(4, 2),
    "a flag": lambda: Keeping(False, lambda own, x: torch.tensor(True)),
    "not persistent": lambda: Keeping([0.0] * 4, lambda own, x: (own.kept + x.mean(0)) / 2, persistent=False),
    "a least value": lambda: Keeping(math.inf, lambda own, x: own.kept.minimum(x.min())),
    "initialized from a batch": begun,
    "extra state that stays": lambda: Extra(torch.ones(2)),
}


@pytest.mark.parametrize("name", [*EQUAL, "max_norm"])
def test_a_worker_gives_a_plain_loops_result(name):
    build, x = (EQUAL[name], X) if name in EQUAL else (lambda: nn.EmbeddingBag(9, 2, max_norm=0.5), IDS)
    torch.manual_seed(0)
    expected = plain_loop(build(), x)
    torch.manual_seed(0)
    train_as_a_worker(compiled(module := build()), x)
    torch.testing.assert_close(state(module), state(expected))
    assert list(module.state_dict()) == list(expected.state_dict())


def transposed():
    module = stack()
    module[2].weight = nn.Parameter(module[0].weight.t()[:2])
    return module


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: stack(lambda one: one.weight.register_hook(torch.zeros_like)), "0.weight has a hook"),
        (lambda: stack(lambda one: one.bias.register_post_accumulate_grad_hook(print)), "0.bias has a hook"),
        (transposed, "2.weight and 0.weight share memory"),
        (ActNorm, "sets scale from its first batch"),
        (lambda: Extra(0, step=1), "Training changes _extra_state"),
        (lambda: Extra(torch.zeros(2), step=1), "Training changes _extra_state"),
        (lambda: Keeping(None, lambda own, x: x.mean(0)), "makes or resizes kept"),
        (lambda: Keeping([5, 5], lambda own, x: x[0, :2].long()), "sets the integers of kept"),
        (lambda: Keeping([math.inf] * 2, lambda own, x: torch.tensor([0, math.inf])), "kept and leaves an infinity"),
    ],
)
def test_what_a_copy_would_get_wrong_is_named(build, words):
    with pytest.raises(SparkTrainError, match=words):
        tried(compiled(build()))


@pytest.mark.parametrize(
    ("start", "rule", "role"),
    [
        (0, lambda own, x: own.kept + 1, "counter"),
        (0.0, lambda own, x: own.kept + len(x), "counter"),
        (0, lambda own, x: (own.kept + 1) % 65536, "fixed"),
        (0, lambda own, x: torch.tensor(1), "fixed"),
        (0.0, lambda own, x: 0.9999 * own.kept + 0.0001 * x.mean(), "statistic"),
        (0.0, lambda own, x: own.kept.maximum(x.abs().max()), "statistic"),
    ],
)
def test_only_what_grows_by_the_same_from_any_value_is_a_counter(start, rule, role):
    tried(model := compiled(Keeping(start, rule)))
    assert model.roles == {"kept": role}


def test_two_workers_add_up_the_counters_of_a_queue_and_nothing_else(spark):
    SparkModel(compiled(module := Queue()), num_workers=2).fit(X, Y, epochs=10, batch_size=8, verbose=0)
    assert (module.seen.item(), module.begun.item()) == (640, 1)
    assert 0 <= module.at < 7
    assert module.steps >= 80


def test_trying_a_module_leaves_it_as_it_was():
    handle = handle_of(compiled(module := ActNorm()))
    handle.signature(Arrays((X, Y), handle.several()).samples)
    handle.prediction_signature(Arrays((X,), handle.several()).samples)
    assert (module.scale.tolist(), module.begun.item(), module.called) == ([1] * 4, False, False)


def test_a_file_holds_extra_state_that_is_a_tensor_and_any_other_is_named(tmp_path):
    SparkModel(compiled(Extra(torch.ones(2)))).save(path := tmp_path / "net.safetensors")
    (loaded := Extra(0)).load_state_dict(load_file(path))
    assert loaded.value.tolist() == [1, 1]
    with pytest.raises(SparkTrainError, match="cannot hold _extra_state"):
        SparkModel(compiled(Extra(3))).save(path)


def test_a_scheduler_of_another_optimizer_is_refused():
    with pytest.raises(SparkTrainError, match="scheduler is not of the optimizer"):
        tried(compiled(stack(), scheduler=lambda _: lr_scheduler.StepLR(sgd(stack()), 1)))


@pytest.mark.parametrize(("steered", "last"), [(False, 10), (True, 15)])
def test_a_schedules_error_past_its_end_shows_but_for_the_steps_that_several_workers_add(steered, last):
    model = compiled(stack(), scheduler=lambda one: lr_scheduler.LambdaLR(one, lambda step: math.sqrt(1 - step / 10)))
    (optimizer := LocalOptimizer(model, {}, steered=steered)).step(last, 1.0)
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        optimizer.step(last + 1, 1.0)


def test_early_stopping_warns_of_a_monitor_that_is_not_logged_as_keras_does():
    with pytest.warns(UserWarning, match="monitors val_loss, and the logs have loss"):
        EarlyStopping().on_epoch_end(0, {"loss": 1.0})


def test_ids_stay_integers_beside_counts():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.line, self.shops, self.words = nn.Linear(4, 2), nn.Embedding(9, 2), nn.EmbeddingBag(9, 2)

        def forward(self, counts, shop, words):
            return self.line(counts) + self.shops(shop) + self.words(words)

    _, signature = tried(compiled(Mixed()), {"counts": IDS, "shop": IDS[:, 0], "words": IDS})
    assert [(one.dtype, one.classes) for one in signature.fed[1:3]] == [("int64", 9)] * 2


def test_a_partial_of_a_stock_loss_takes_labels_that_are_doubles():
    loss, labels = functools.partial(nn.functional.cross_entropy, label_smoothing=0.1, ignore_index=-1), Y.copy()
    labels[3] = -1
    expected = loss((module := stack())(torch.tensor(X)), torch.tensor(labels)).item()
    found = SparkModel(compiled(module, loss=loss)).evaluate(X, labels.astype(float), batch_size=64)
    assert found == {"loss": pytest.approx(expected)}


SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.mark.parametrize("labels", [IDS % 2, IDS[:, :1]], ids=["several labels", "regression"])
def test_a_head_of_transformers_takes_integers_for_its_floats(labels):
    config = transformers.BertConfig(vocab_size=9, num_labels=labels.shape[1], **SIZES)
    model = compiled(module := transformers.BertForSequenceClassification(config).eval(), loss=None)
    tried(model, IDS, labels)
    expected = module(torch.tensor(IDS), labels=torch.tensor(labels).float()).loss.item()
    assert SparkModel(model).evaluate(IDS, labels)["loss"] == pytest.approx(expected, rel=1e-5)


def test_wav2vec2_trains():
    convolutions = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(**SIZES, **convolutions, num_conv_pos_embeddings=4)
    weight = (module := transformers.Wav2Vec2ForSequenceClassification(config)).wav2vec2.encoder.pos_conv_embed.conv
    before = weight.weight.detach()
    train_as_a_worker(compiled(module, loss=None), np.tile(X, 16))
    assert not torch.equal(weight.weight, before)


def test_a_causal_language_model_with_a_label_for_each_row_is_told_to_do_without(spark):
    module = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1))
    frame = spark.createDataFrame([([1, 2, 3], 1.0)] * 4, "ids array<int>, label double")
    options = {"model": compiled(module, loss=None), "features_col": {"input_ids": "ids"}}
    with pytest.raises(SparkTrainError, match="label_col=None"):
        SparkModel(**options).fit(frame, verbose=0)
    assert SparkModel(**options, label_col=None).evaluate(frame)["loss"] > 0
