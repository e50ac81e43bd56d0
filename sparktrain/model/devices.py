"""What each framework says of the GPUs. Importing this module starts none, so that a task can choose its GPU first."""

import contextlib
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from typing import Protocol


class UnusableError(Exception):
    """A framework's own words on why it cannot use a GPU."""


class Gpus(Protocol):
    """The GPUs as one framework sees them."""

    with_cuda: str  # What to install.

    def count(self) -> int:
        """It starts the framework."""

    def use(self, position: int | None) -> tuple[int, str]:
        """Move to this GPU, if one is given and it is not too late. Returns the position and model of the one in use.

        It multiplies two matrices there, since a GPU can be listed and yet be full, or too new for the framework.
        """

    def why_none(self) -> str: ...


class TensorFlowGpus:
    with_cuda = "sparktrain's gpu extra (TensorFlow with CUDA)"

    def count(self) -> int:
        import tensorflow as tf

        return len(tf.config.list_physical_devices("GPU")) if tf.config.get_visible_devices("GPU") else 0

    def use(self, position: int | None) -> tuple[int, str]:
        import tensorflow as tf

        gpus = tf.config.list_physical_devices("GPU")
        with contextlib.suppress(RuntimeError, ValueError):  # It has run an operation, or has a memory limit.
            if position is not None:
                tf.config.set_visible_devices(gpus[position], "GPU")
            for gpu in gpus:  # A function of the user's may then ask for the same, though that is too late.
                tf.config.experimental.set_memory_growth(gpu, True)
        gpu = tf.config.get_visible_devices("GPU")[0]
        with _as_unusable(RuntimeError, tf.errors.OpError), tf.device("/GPU:0"):
            tf.matmul(tf.ones((8, 8)), tf.ones((8, 8))).numpy()
        return gpus.index(gpu), tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")

    def why_none(self) -> str:
        """TensorFlow logs the reason once, at a level that workers hide. So a new process is asked."""
        command = [sys.executable, "-c", "import tensorflow as tf; tf.config.list_physical_devices('GPU')"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "0"}
            log = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120).stderr
            lines = re.findall(r"\] (.*(?:cuInit|dlopen|[Cc]ould not (?:find|load)|driver|compute capability).*)", log)
            return " ".join(list(dict.fromkeys(lines))[:3])[:600]
        return ""


class JaxGpus:
    with_cuda = "JAX with CUDA"

    def count(self) -> int:
        import jax

        with _as_unusable(RuntimeError):
            return sum(device.platform == "gpu" for device in jax.local_devices())

    def use(self, position: int | None) -> tuple[int, str]:
        import jax

        if position is not None:
            jax.config.update("jax_default_device", jax.local_devices()[position])
        with _as_unusable(RuntimeError):
            (gpu,) = (jax.numpy.ones((8, 8)) @ jax.numpy.ones((8, 8))).block_until_ready().devices()
        return jax.local_devices().index(gpu), gpu.device_kind

    def why_none(self) -> str:
        import jax

        with _as_unusable(RuntimeError):
            jax.devices("cuda")
        return ""


class TorchGpus:
    with_cuda = "PyTorch with CUDA"

    def count(self) -> int:
        import torch

        with warnings.catch_warnings(), _as_unusable(RuntimeError):
            warnings.simplefilter("ignore")  # `why_none` has the same words.
            if not torch.cuda.is_available():
                return 0
            torch.cuda.init()  # Until then it counts by CUDA_VISIBLE_DEVICES, which CUDA may have read already.
        return torch.cuda.device_count()

    def use(self, position: int | None) -> tuple[int, str]:
        import torch

        with _as_unusable(RuntimeError):
            if position is not None:
                torch.cuda.set_device(position)
            ones = torch.ones(8, 8, device="cuda")
            (ones @ ones).cpu()
        return torch.cuda.current_device(), torch.cuda.get_device_name()

    def why_none(self) -> str:
        import torch

        with _as_unusable(RuntimeError, AssertionError):  # The second is from a build without CUDA.
            torch.cuda.init()
        return ""


FRAMEWORKS: dict[str, type[Gpus]] = {"tensorflow": TensorFlowGpus, "jax": JaxGpus, "torch": TorchGpus}


def keras_backend() -> str:
    import keras

    return keras.backend.backend()


@contextlib.contextmanager
def _as_unusable(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UnusableError(" ".join(str(error).split())[:600]) from error
