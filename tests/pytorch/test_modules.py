"""Plain modules on real Spark, against the loop that one would write for them."""

import copy

import numpy as np
import pytest
import torch
import torchmetrics
from safetensors.torch import load_file
from torch import nn
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from sparktrain import EarlyStopping, SparkModel, SparkTrainError, TorchModel, settings
from sparktrain.data.arrays import Arrays
from sparktrain.model.frameworks import handle_of
from sparktrain.nodes import Node

RNG = np.random.default_rng(0)
Y = RNG.integers(0, 3, 200)
X = (2 * np.eye(4)[Y] + RNG.normal(0, 0.6, (200, 4))).astype("float32")
IN_ORDER = {"batch_size": 16, "shuffle": False, "verbose": 0}


def network():
    """With a frozen layer, tied weights, a kernel of three axes, and buffers."""
    torch.manual_seed(0)
    frozen, first, tied = nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 8)
    tied.weight = first.weight
    convolved = [nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 4, 3, bias=False), nn.Flatten(), nn.BatchNorm1d(8)]
    return nn.Sequential(frozen, *convolved, first, nn.Tanh(), tied, nn.Linear(8, 3))


def grouped(module):
    groups = [{"params": module[:-1].parameters()}, {"params": module[-1].parameters(), "lr": 0.03, "weight_decay": 0}]
    return torch.optim.AdamW(groups, 0.01, weight_decay=0.1)


def classifier(module=None, **more):
    options = {"loss": nn.CrossEntropyLoss(), "optimizer": grouped, "metrics": MulticlassAccuracy(3)} | more
    return TorchModel(network() if module is None else module, **options)


def plain_loop(model, epochs):
    """Returns the trained copy, and each epoch's loss and metrics."""
    module, metrics = copy.deepcopy(model.module).train(), copy.deepcopy(model.metrics)
    optimizer, history = model.optimizer(module), {name: [] for name in ("loss", *metrics)}
    scheduler = model.scheduler and model.scheduler(optimizer)
    for _ in range(epochs):
        total = 0.0
        for x, y in zip(torch.tensor(X).split(16), torch.tensor(Y).split(16), strict=True):
            optimizer.zero_grad()
            (loss := model.loss(outputs := module(x), y)).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
            total += loss.item() * len(x)
            for one in metrics.values():
                one.update(outputs, y)
        history["loss"].append(total / len(X))
        for name, one in metrics.items():
            history[name].append(one.compute().item())
            one.reset()
    return module.eval(), history


def assert_same(module, expected):
    torch.testing.assert_close(dict(module.state_dict()), dict(expected.state_dict()), atol=1e-4, rtol=1e-3)


@pytest.fixture(scope="module")
def frame(spark):
    """Its labels are doubles, as Spark ML has them."""
    return spark.createDataFrame(zip(X.tolist(), map(float, Y), strict=True), "features array<double>, label double")


def test_one_worker_equals_a_plain_loop_also_over_two_fits_and_a_resume(spark, tmp_path):
    def scheduled():
        metrics = [MulticlassAccuracy(3), MulticlassF1Score(3)]
        return classifier(scheduler=lambda one: torch.optim.lr_scheduler.StepLR(one, 10, 0.7), metrics=metrics)

    expected, history = plain_loop(model := scheduled(), 4)
    spark_model = SparkModel(model, num_workers=1)
    first = spark_model.fit(X, Y, epochs=2, checkpoint_dir=tmp_path, **IN_ORDER).history
    second = spark_model.fit(X, Y, epochs=2, **IN_ORDER).history
    assert {name: first[name] + second[name] for name in first} == {
        name: pytest.approx(values, abs=1e-4) for name, values in history.items()
    }
    assert list(history) == ["loss", "accuracy", "f1_score"]
    assert_same(model.module, expected)

    SparkModel(resumed := scheduled(), num_workers=1).fit(X, Y, epochs=4, checkpoint_dir=tmp_path, **IN_ORDER)
    assert_same(resumed.module, expected)


def test_steps_that_are_trained_during_an_exchange_go_on_top_of_the_servers_weights():
    handle = handle_of(classifier())
    rows = Arrays((X, Y), handle.several())
    signature = handle.signature(rows.samples)
    handle.try_training(signature, saves=False)
    trainer = handle.pack().trainer(signature, settings.training(), 16, 0)
    trainer.start(0, 2, {})
    before = trainer.read()
    trainer.mark()
    trainer.train_on([[X[:16], Y[:16]], [X[16:32], Y[16:32]]], 32)
    after = trainer.read()
    trainer.blend({key: value + 3 for key, value in before.items()})
    assert all((after[key] != before[key]).any() for key in before)
    torch.testing.assert_close(trainer.read(), {key: np.asarray(value + 3) for key, value in after.items()})


def test_two_workers_train_a_frame_and_the_file_and_the_executors_give_the_modules_results(frame, tmp_path):
    model = classifier(scheduler=lambda one: torch.optim.lr_scheduler.OneCycleLR(one, 0.03, total_steps=8 * 13))
    _, history = plain_loop(model, 8)
    spark_model, frozen = SparkModel(model, num_workers=2, seed=0), model.module[0].weight.clone()
    spark_model.fit(frame, epochs=8, batch_size=16, output=tmp_path / "net.safetensors", verbose=0)

    (loaded := network().eval()).load_state_dict(load_file(tmp_path / "net.safetensors"))
    assert_same(model.module, loaded)
    assert torch.equal(loaded[0].weight, frozen)
    assert int(loaded[4].num_batches_tracked) == pytest.approx(8 * 13, abs=8)
    with torch.no_grad():
        outputs, y = loaded(torch.tensor(X)), torch.tensor(Y)
    expected = {"loss": model.loss(outputs, y).item(), "accuracy": MulticlassAccuracy(3)(outputs, y).item()}
    assert expected["accuracy"] > history["accuracy"][-1] - 0.03
    assert spark_model.evaluate(frame) == pytest.approx(expected, abs=1e-5) == spark_model.evaluate(X, Y)
    predicted = [row.prediction for row in spark_model.predict(frame).collect()]
    np.testing.assert_allclose([predicted, spark_model.predict(X)], [outputs, outputs], atol=1e-5)
    assert model.module.training


def test_early_stopping_ends_with_the_best_epochs_weights(frame):
    stopping = EarlyStopping(patience=2, restore_best_weights=True)
    spark_model, wrong = SparkModel(classifier(), num_workers=2), (X, (Y + 1) % 3)
    losses = spark_model.fit(frame, epochs=30, validation_data=wrong, callbacks=[stopping], verbose=0).history[
        "val_loss"
    ]
    assert len(losses) == np.argmin(losses) + 3 < 30
    assert spark_model.evaluate(*wrong)["loss"] == pytest.approx(min(losses), abs=1e-5)


def test_a_module_in_bfloat16_with_named_inputs_and_ids_fits_a_regression(spark):
    class Prices(nn.Module):
        def __init__(self):
            super().__init__()
            self.shops, self.line = nn.Embedding(3, 1), nn.Linear(4, 1)

        def forward(self, shop, x):
            return self.shops(shop) + self.line(x)

    torch.manual_seed(0)
    y = 3.0 * Y + X[:, 3]
    model = TorchModel(
        Prices().bfloat16(),
        loss=lambda out, y: nn.functional.mse_loss(out[:, 0].float(), y),
        optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.03, momentum=0.8),
    )
    spark_model = SparkModel(model, num_workers=2, seed=0)
    spark_model.fit({"shop": Y, "x": X}, y, epochs=12, batch_size=8, verbose=0)
    assert np.abs(spark_model.predict({"shop": Y, "x": X})[:, 0] - y).mean() < 0.1 * y.std()
    with pytest.raises(SparkTrainError, match=r"x\['shop'\] holds id 3, but the Embedding's ids are 0 to 2"):
        spark_model.predict({"shop": np.array([0, 3]), "x": X[:2]})


def test_labels_get_the_shape_of_the_outputs_so_that_nothing_is_broadcast():
    model = TorchModel(nn.Linear(4, 1), loss=nn.MSELoss(), optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1))
    expected = np.square(model.module(torch.tensor(X)).detach().numpy()[:, 0] - Y).mean()
    assert SparkModel(model).evaluate(X, Y) == {"loss": pytest.approx(expected, rel=1e-5)}
    pixels = np.arange(8).reshape(2, 4)
    np.testing.assert_allclose(SparkModel(model).predict(pixels), SparkModel(model).predict(pixels.astype(float)))


def test_stacked_normalization_a_sparse_table_and_a_last_batch_of_one_row_train(spark):
    class Squeezed(nn.Sequential):
        def forward(self, x):
            return super().forward(x).squeeze(1)

    torch.manual_seed(0)
    blocks = [one for _ in range(3) for one in (nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU())]
    module = Squeezed(nn.EmbeddingBag(3, 8, sparse=True), *blocks, nn.Linear(8, 1))
    model = TorchModel(
        module,
        loss=nn.BCEWithLogitsLoss(),
        optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.05, momentum=0.5),
        metrics=torchmetrics.AveragePrecision("binary", thresholds=20),
    )
    ids, spark_model = np.stack([Y, Y], 1)[:193], SparkModel(model, num_workers=1, frequency=2)
    spark_model.fit(ids, ids[:, 0] == 1, epochs=3, batch_size=16, verbose=0)
    assert [role for name, role in model.roles.items() if "mean" in name] == ["statistic"] * 3
    assert spark_model.evaluate(ids, ids[:, 0] == 1)["average_precision"] == 1


def test_nodes_say_that_they_take_only_keras_models(tmp_path):
    for model in (classifier(), network()):
        with pytest.raises(SparkTrainError, match="Node takes only Keras models"):
            Node(model, ps="127.0.0.1:8000", num_workers=1, save_dir=tmp_path)


OUTSIDE = network()


@pytest.mark.parametrize(
    ("model", "fit", "words"),
    [
        (network, {}, r"sparktrain\.TorchModel\(module, loss="),
        (lambda: classifier(optimizer=grouped(OUTSIDE)), {}, "optimizer must be a function such as"),
        (lambda: classifier(optimizer=lambda _: grouped(OUTSIDE)), {}, "not of the module that its function was given"),
        (
            lambda: classifier(OUTSIDE, loss=lambda out, y: out.sum() + OUTSIDE[-1].weight.sum(), metrics=None),
            {},
            "uses the module through a variable",
        ),
        (lambda: classifier(loss=nn.CrossEntropyLoss(reduction="none")), {}, r"one number, and has shape \(2,\)"),
        (lambda: classifier(metrics=torchmetrics.AUROC("multiclass", num_classes=3)), {}, "'auroc' does not add up"),
        (lambda: classifier(scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau), {}, "needs a metric"),
        (classifier, {"data": X[:, :3]}, r"fails on x with shape \(3,\).*cannot be multiplied"),
        (classifier, {"y": Y + 1}, "y holds class 3, but the model's classes are 0 to 2"),
        (classifier, {"y": Y.astype(str)}, "y holds strings"),
        (classifier, {"class_weight": {0: 2}}, "takes no class_weight"),
        (classifier, {"sample_weight": Y}, "takes no sample weights"),
        (classifier, {"output": "net.pt"}, r"must end in \.safetensors"),
        (classifier, {"callbacks": [EarlyStopping("val_los", mode="min")]}, "monitor must be one of"),
    ],
)
def test_what_cannot_work_is_named(spark, model, fit, words):
    with pytest.raises(SparkTrainError, match=words):
        SparkModel(model()).fit(**{"data": X, "y": Y, "verbose": 0} | fit)
