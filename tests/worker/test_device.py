import contextlib
import os
import socket
import threading

import pytest

from sparktrain.errors import ClusterError, DeviceError
from sparktrain.model import devices
from sparktrain.worker import device, gpus
from tests.support.gpus import Cuda, nvidia_smi


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Gives the host its GPUs, and returns the framework of a process that has claimed nothing yet."""

    def with_gpus(count, script=None):
        monkeypatch.setattr(os, "environ", {"PATH": nvidia_smi(tmp_path, count, script=script)})
        monkeypatch.setitem(devices.FRAMEWORKS, "any", cuda := Cuda(count))
        return cuda

    monkeypatch.setattr(device, "_claim", None)
    monkeypatch.setattr(gpus.glob, "glob", lambda _: [])
    monkeypatch.setattr(gpus, "LINGER_SECONDS", 0)
    monkeypatch.setattr(gpus, "SETTLE_SECONDS", 0)
    gpus.on_host.cache_clear()
    yield with_gpus
    gpus.on_host.cache_clear()
    if hold := device.held():
        hold.release()


@pytest.fixture
def other():
    """Makes the hold of another process."""
    with contextlib.ExitStack() as undo:

        def hold(*pool):
            undo.callback((one := gpus.Hold(pool)).release)
            return one

        yield hold


def task(wanted="auto", assigned=(), own=()):
    return device.start(device.claim(wanted, assigned, 1, "any", own))


def stays(hold, meanwhile=lambda: None):
    """Whether it keeps its GPU until a task that comes after a few looks."""
    answers = iter([False, False, False, True])

    def arrives(seconds):
        if not seconds:
            meanwhile()
        return next(answers)

    return hold.keep_until(arrives)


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


def test_the_assigned_gpu_memory_growth_and_threads_are_set_before_the_framework_starts(host):
    host(4)
    os.environ.update(CUDA_VISIBLE_DEVICES="2,3", TF_NUM_INTEROP_THREADS="7")
    assert device.claim("auto", ["1"], 3, "any").gpu == "3"
    names = ["CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"]
    assert [os.environ[name] for name in names] == ["3", "true", "3", "7"]


@pytest.mark.parametrize(("visible", "expected"), [(None, "1"), ("2,0", "2"), ("0,2,7,1", "2"), ("0,-1,1", "0")])
def test_with_no_assignment_a_worker_takes_the_visible_gpu_that_has_the_fewest(host, other, visible, expected):
    host(3)
    os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    other("0")
    assert task() == f"gpu:{expected} (card {expected})"


def test_workers_that_start_at_once_spread_evenly(host, other):
    host(4)
    gpus.on_host()
    together, taken = threading.Barrier(12), []

    def start():
        together.wait(60)
        taken.append(other(*"0123").gpu)

    for thread in (threads := [threading.Thread(target=start) for _ in range(12)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(taken) == list("000111222333")


def test_a_fraction_of_a_gpu_moves_to_a_free_one_of_the_same_executor_only(host, other):
    host(3)
    other("1")
    assert task(assigned=["1"], own=["1", "2"]) == "gpu:2 (card 2)"


def test_a_reused_process_keeps_its_gpu_when_spark_assigns_another(host):
    host(2)
    assert [task(assigned=[address]) for address in "10"] == ["gpu:1 (card 1)"] * 2


def test_two_gpus_for_one_task_are_refused(host):
    host(2)
    with pytest.raises(DeviceError, match=r"2 GPUs to one task.*\n.*spark.task.resource.gpu.amount=1"):
        task(assigned=["0", "1"])


def test_an_idle_process_keeps_its_gpu_until_another_wants_it(host, other):
    host(2)
    hold = other("0", "1")
    assert stays(hold)
    assert stays(hold, lambda: other("0", "1"))  # That one takes the free GPU.
    assert not stays(hold, lambda: other("0"))


def test_of_two_idle_processes_on_a_gpu_one_stays(host, other):
    host(1)
    first, second, verdicts = other("0"), other("0"), []

    def leave():
        verdicts.append(stays(second))
        second.release()

    assert (stays(first, leave), verdicts) == (True, [False])


def test_a_task_does_not_share_a_gpu_while_another_is_free(host, other):
    host(2)
    hold = other("0", "1")
    other("0")
    assert not hold.keep_until(lambda _: True)
    other("1")
    assert hold.keep_until(lambda _: True)


@pytest.mark.parametrize(("may_move", "assigned"), [(True, ["1"]), (True, []), (False, [])])
def test_a_framework_that_started_before_the_claim_is_moved_or_else_reported_where_it_is(
    host, other, may_move, assigned
):
    cuda = host(3)
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
    cuda.count()
    cuda.may_move = may_move
    other("2")
    assert task(assigned=assigned) == ("gpu:0 (card 0)" if may_move else "gpu:2 (card 2)")


def test_a_framework_that_is_stuck_on_another_gpu_than_sparks_is_an_error(host):
    cuda = host(2)
    cuda.count()
    cuda.may_move = False
    with pytest.raises(device.SpentProcessError, match="other code had already started any on all GPUs"):
        task(assigned=["1"])


def test_gpus_that_only_the_framework_knows_are_spread_over_too(host, other):
    host(0).present = 2
    other("0")
    assert task() == "gpu:1 (card 1)"


@pytest.mark.parametrize("assigned", [["1"], []])
@pytest.mark.parametrize(
    ("fault", "says"), [({"present": 0}, "no CUDA in this"), ({"fault": "no kernel"}, "no kernel")]
)
def test_a_gpu_that_does_not_work_is_an_error_and_never_the_cpu(host, assigned, fault, says):
    vars(host(2)).update(fault)
    which = "Spark assigned GPU 1" if assigned else "has GPU 0"
    with pytest.raises(
        ClusterError, match=f"(?s){which}.*any cannot use it.*{says}.*{socket.gethostname()}.*CUDA build"
    ):
        task(assigned=assigned)
    if "present" in fault:  # Not even once the process has trained on the CPU.
        assert task("cpu") == "cpu"
        with pytest.raises(ClusterError, match="any cannot use it"):
            task(assigned=assigned)


@pytest.mark.parametrize(
    ("said", "code", "card", "is_error"),
    [
        ("Driver/library version mismatch", 18, False, True),
        ("Unable to determine the device handle", 15, False, True),
        ("It could not communicate with the driver", 9, True, True),
        ("It could not communicate with the driver", 9, False, False),
        ("cannot execute binary file", 126, False, False),
        ("No devices were found", 6, True, False),  # As in a container that was given none.
    ],
)
def test_a_broken_driver_is_an_error_where_the_host_has_a_gpu(host, monkeypatch, said, code, card, is_error):
    host(0, f"echo {said}; exit {code}")
    monkeypatch.setattr(gpus, "_has_card", lambda: card)
    with pytest.raises(ClusterError, match=said) if is_error else contextlib.nullcontext():
        assert task() == "cpu"


def test_with_no_gpu_the_cpu_will_do_unless_a_gpu_is_required(host):
    host(0)
    assert task() == "cpu"
    with pytest.raises(DeviceError, match=r"(?s)sees none.*spark.task.resource.gpu.amount"):
        task("gpu")


@pytest.mark.parametrize("visible", ["", "-1"])
def test_hidden_gpus_are_not_asked_about(host, visible):
    host(2, "exit 18")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert task() == "cpu"


@pytest.mark.parametrize("later", ["auto", "gpu"])
def test_the_cpu_leaves_the_visible_devices_as_they_were_and_is_not_passed_on_in_silence(host, later):
    host(4)
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,3"
    assert (task("cpu", ["0"]), os.environ["CUDA_VISIBLE_DEVICES"]) == ("cpu", "2,3")
    with pytest.raises(device.SpentProcessError, match="has run on the CPU"):
        task(later)


def test_a_process_with_a_gpu_cannot_go_back_to_the_cpu(host):
    host(1)
    task()
    with pytest.raises(device.SpentProcessError, match="already uses a GPU"):
        task("cpu")
