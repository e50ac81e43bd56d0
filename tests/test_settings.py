import inspect

import numpy as np
import pytest

from sparktrain import SparkModel, SparkTrainError, optimizers, settings
from sparktrain.errors import SettingError
from sparktrain.nodes import Node
from sparktrain.settings import listen


def schedule(**options):
    return settings.schedule(**{"epochs": 1, "batch_size": 32, "shuffle": True} | options)


def columns(**options):
    return settings.columns(**{"features": "x", "label": "y", "weight": None} | options)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (settings.training, {"optimizer": "adma"}, "Did you mean 'adam'?"),
        (settings.training, {"optimizer": object()}, "a Keras one belongs in model.compile()"),
        (settings.training, {"optimizer": optimizers.GradientAdam()}, 'pass frequency="batch"'),
        (settings.training, {"mode": "async"}, "Did you mean 'asynchronous'?"),
        (settings.training, {"mode": "synchronous", "max_staleness": 2}, "max_staleness is for asynchronous mode"),
        (settings.training, {"frequency": "epochs"}, "Did you mean 'epoch'?"),
        (settings.training, {"frequency": 0}, "frequency must be a whole number of 1 or more, not 0."),
        (settings.training, {"frequency": True}, "frequency must be a whole number"),
        (settings.training, {"max_staleness": -1}, "max_staleness must be a whole number of 0 or more"),
        (settings.training, {"scale_learning_rate": 1}, "must be 'auto' or True or False, not 1."),
        (settings.training, {"schedule_steps": "workers"}, "Did you mean 'worker'?"),
        (settings.training, {"schedule_steps": 100}, "schedule_steps must be 'auto' or 'run' or 'worker', not 100."),
        (settings.training, {"device": "GPU"}, "Did you mean 'gpu'?"),
        (settings.training, {"memory_budget": "lots"}, 'a size such as "512m"'),
        (settings.training, {"memory_budget": 512}, "memory_budget, in bytes, must be"),
        (settings.training, {"seed": 1.5}, "seed must be a whole number"),
        (schedule, {"epochs": 0}, "epochs must be a whole number of 1 or more"),
        (schedule, {"batch_size": "32"}, "batch_size must be a whole number of 1 or more, not '32'."),
        (schedule, {"shuffle": "batch"}, "shuffle must be True or False"),
        (columns, {"features": []}, "features_col must be a column's name, a list of names, or a dict"),
        (columns, {"label": ["y", 1]}, "label_col must be"),
        (columns, {"weight": {"price": ["w"]}}, "sample_weight_col must be a column's name"),
        (listen, {"host": "http://driver"}, "with no scheme or port"),
        (listen, {"bind_host": "driver:80"}, "bind_host must be a host name"),
        (listen, {"port": 65536}, "port must be a whole number from 0 to 65535"),
        (listen, {"port": "9000-8000"}, "a range of at least one port"),
        (listen, {"port": range(65000, 70000)}, "a range of at least one port"),
        (listen, {"token": ""}, "printable ASCII"),
        (optimizers.Adam, {"beta_1": 1}, "beta_1 must be a number from 0 up to, but not including, 1"),
        (optimizers.Adagrad, {"learning_rate": float("nan")}, "learning_rate must be a number above 0"),
        (optimizers.GradientAdam, {"learning_rate": None}, "learning_rate must be a number above 0"),
    ],
)
def test_a_wrong_setting_says_what_would_be_right(make, options, message):
    with pytest.raises(SparkTrainError) as caught:
        make(**options)
    assert message in str(caught.value)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("function", "name", "default"),
    [(SparkModel.__init__, "mode", "asynchronous"), (SparkModel.fit, "epochs", 1), (Node.serve, "table_memory", "4g")],
)
def test_help_shows_each_option_with_its_default_and_meaning(function, name, default):
    assert inspect.signature(function).parameters[name].default == default
    assert f"{name}: {settings.OPTIONS[name].help}" in inspect.getdoc(function)


def test_an_unknown_or_misplaced_argument_is_a_type_error_that_names_the_nearest():
    with pytest.raises(TypeError, match=r"no argument 'workers'\. Did you mean 'num_workers'"):
        settings.checked({"workers": 2}, settings.MODEL)
    with pytest.raises(TypeError, match="no argument 'epochs'"):
        settings.checked({"epochs": 2}, settings.MODEL)


def test_the_frozen_settings_have_the_declared_defaults():
    assert (settings.schedule(), listen()) == (settings.Schedule(), settings.Listen())


def test_a_refused_token_is_not_repeated():
    with pytest.raises(SettingError) as caught:
        listen(token="my secret")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("port", ["8000-8002", (8000, 8002), [8000, 8002], range(8000, 8003)])
def test_a_range_of_ports_may_be_given_in_any_usual_way(port):
    assert list(listen(port=port).ports) == [8000, 8001, 8002]


@pytest.mark.parametrize(("port", "ports"), [(None, [0]), (80, [80]), ("80", [80]), (np.int64(80), [80])])
def test_one_port_is_a_range_of_one(port, ports):
    assert list(listen(port=port).ports) == ports


@pytest.mark.parametrize(("host", "kept"), [("node_1.example", "node_1.example"), ("::", "::"), ("[::1]", "::1")])
def test_hosts_are_names_or_addresses(host, kept):
    assert listen(host=host).host == kept


def test_settings_are_read_as_a_user_writes_them():
    training = settings.training(optimizer="AdaGrad", frequency=np.int32(8), memory_budget="1.5 GiB")
    assert (training.optimizer, training.push_batches, training.memory_budget) == (optimizers.Adagrad(), 8, 3 << 29)
    assert columns(features=["a", "b"], label=None, weight="w") == {
        ("features", None): ["a", "b"],
        ("weight", None): ["w"],
    }
    assert columns(features={"x": "a"}, label=None) == {("features", "x"): ["a"]}


@pytest.mark.parametrize(
    ("frequency", "expected"),
    [("auto", (None, True, "auto")), ("epoch", (None, False, "epoch")), ("batch", (1, False, 1)), (8, (8, False, 8))],
)
def test_only_the_frequency_auto_lets_rounds_choose_themselves(frequency, expected):
    training = settings.training(frequency=frequency)
    assert (training.push_batches, training.auto_rounds, training.frequency) == expected


def test_rounds_and_schedule_steps_are_auto_by_default_and_a_number_of_batches_wins():
    assert settings.training() == settings.Training()
    assert (settings.training().frequency, settings.training().schedule_steps) == ("auto", "auto")
    assert settings.Training(push_batches=4, auto_rounds=True).frequency == 4


def test_auto_leaves_a_callbacks_rate_alone_and_gradients_are_never_scaled():
    def scales(**options):
        return [settings.training(**options).scales_rate(set_by_callback=steered) for steered in (False, True)]

    assert scales() == [True, False]
    assert scales(scale_learning_rate=True) == [True, True]
    assert scales(scale_learning_rate=False) == [False, False]
    assert scales(scale_learning_rate=True, optimizer=optimizers.GradientAdam(), frequency="batch") == [False, False]


@pytest.mark.parametrize("text", ["soon", "0", "-1", "inf", "nan"])
def test_deadlines_come_from_the_environment(text, monkeypatch):
    monkeypatch.setenv("SPARKTRAIN_IDLE_SECONDS", "2.5")
    assert settings.Deadlines.from_environment().idle == 2.5
    monkeypatch.setenv("SPARKTRAIN_IDLE_SECONDS", text)
    with pytest.raises(SettingError, match=f"SPARKTRAIN_IDLE_SECONDS must be a number above 0, not '{text}'"):
        settings.Deadlines.from_environment()
