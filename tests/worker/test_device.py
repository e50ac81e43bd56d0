import os
import sys
from types import SimpleNamespace

import pytest

from sparktrain.errors import DeviceError
from sparktrain.model import devices
from sparktrain.worker import device


@pytest.fixture
def fresh(monkeypatch):
    """The environment of a Python worker that has not started its back end."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(device, "_started_with", [])
    return os.environ


def start(claim, monkeypatch, found=None, seen=1):
    monkeypatch.setitem(sys.modules, "keras", SimpleNamespace(backend=SimpleNamespace(backend=lambda: "tensorflow")))
    monkeypatch.setattr(devices, "usable_gpu", lambda backend, index: found)
    monkeypatch.setattr(devices, "gpus_seen", lambda backend: seen)
    monkeypatch.setattr(devices, "why_no_gpu", lambda backend: "")
    return device.start(claim, 0)


@pytest.mark.parametrize(
    ("address", "visible", "expected"),
    [
        ("1", None, "1"),
        ("1", "2,3", "3"),
        ("0", "GPU-aa, GPU-bb", "GPU-aa"),
        ("GPU-bb", "GPU-aa,GPU-bb", "GPU-bb"),
        ("MIG-cc", None, "MIG-cc"),
        ("GPU-bb", "0,1", "GPU-bb"),
    ],
)
def test_an_address_is_read_among_the_visible_gpus(address, visible, expected):
    assert device.cuda_name(address, visible) == expected


@pytest.mark.parametrize(
    ("address", "visible"), [("5", "2,3"), ("3", "1,2,3"), ("0", ""), ("0", "-1"), ("GPU-cc", "GPU-aa")]
)
def test_an_address_that_is_not_visible_names_both(address, visible):
    with pytest.raises(DeviceError, match=f"GPU {address}.*CUDA_VISIBLE_DEVICES is '{visible}'"):
        device.cuda_name(address, visible)


def test_the_assigned_gpu_memory_growth_and_threads_are_set_before_the_back_end_starts(fresh):
    fresh["CUDA_VISIBLE_DEVICES"] = "2,3"
    assert device.claim("auto", ["1"], 3, "tensorflow").gpu == "3"
    assert fresh["CUDA_VISIBLE_DEVICES"] == "3"
    assert fresh["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert fresh["TF_NUM_INTRAOP_THREADS"] == "3"


def test_asking_for_the_cpu_hides_an_assigned_gpu(fresh):
    assert device.claim("cpu", ["0"], 1, "tensorflow").gpu is None
    assert fresh["CUDA_VISIBLE_DEVICES"] == "-1"


def test_the_users_own_thread_count_wins(fresh):
    fresh["TF_NUM_INTRAOP_THREADS"] = "7"
    device.claim("auto", [], 1, "tensorflow")
    assert fresh["TF_NUM_INTRAOP_THREADS"] == "7"
    assert "CUDA_VISIBLE_DEVICES" not in fresh


def test_a_reused_process_may_keep_its_gpu_but_not_take_another(fresh, monkeypatch):
    fresh["CUDA_VISIBLE_DEVICES"] = "2,3"
    start(device.claim("auto", ["1"], 1, "tensorflow"), monkeypatch, ("0", "A100"))
    assert device.claim("auto", ["1"], 1, "tensorflow").gpu == "3"
    with pytest.raises(DeviceError, match=r"GPU 2 .*\n.*spark\.python\.worker\.reuse=false"):
        device.claim("auto", ["0"], 1, "tensorflow")


@pytest.mark.parametrize(
    ("claim", "found", "expected"),
    [
        (device.Assignment("auto", None), None, "cpu"),
        (device.Assignment("auto", None), ("1", "A100"), "gpu:1 (A100)"),
        (device.Assignment("gpu", "3"), ("0", "A100"), "gpu:3 (A100)"),
        (device.Assignment("auto", "3"), None, DeviceError("assigned GPU 3.*cannot use it")),
        (device.Assignment("gpu", None), None, DeviceError("spark.task.resource.gpu.amount")),
        (device.Assignment("cpu", None), ("0", "A100"), DeviceError("already uses a GPU")),
    ],
)
def test_a_worker_never_falls_back_silently(fresh, monkeypatch, claim, found, expected):
    if isinstance(expected, str):
        assert start(claim, monkeypatch, found) == expected
    else:
        with pytest.raises(DeviceError, match=str(expected)):
            start(claim, monkeypatch, found)


def test_an_earlier_import_does_no_harm_unless_it_has_started_cuda(fresh, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", object())
    claim = device.claim("auto", ["1"], 1, "tensorflow")
    assert fresh["CUDA_VISIBLE_DEVICES"] == "1"
    assert start(claim, monkeypatch, ("0", "A100")) == "gpu:1 (A100)"
    with pytest.raises(DeviceError, match="other code had already started tensorflow on all GPUs"):
        start(claim, monkeypatch, ("0", "A100"), seen=2)


def test_the_cpu_leaves_the_visible_devices_as_they_were(fresh, monkeypatch):
    fresh["CUDA_VISIBLE_DEVICES"] = "2,3"
    assert start(device.claim("cpu", [], 1, "tensorflow"), monkeypatch) == "cpu"
    assert fresh["CUDA_VISIBLE_DEVICES"] == "2,3"
    with pytest.raises(DeviceError, match='has run with device="cpu"'):
        device.claim("gpu", [], 1, "tensorflow")
