"""What each back end says of the GPUs. Importing this module starts none, so that a task can choose its GPU first."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys


def start_backend() -> str:
    """Returns the back end's name."""
    import keras

    return keras.backend.backend()


def why_no_gpu(backend: str) -> str:
    """TensorFlow logs the reason once, at a level that workers hide. So a new process is asked."""
    if backend != "tensorflow":
        return ""
    command = [sys.executable, "-c", "import tensorflow as tf; tf.config.list_physical_devices('GPU')"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "0"}
        log = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120).stderr
        lines = re.findall(r"\] (.*(?:cuInit|dlopen|[Cc]ould not (?:find|load)|driver|compute capability).*)", log)
        return f" It says: {' '.join(list(dict.fromkeys(lines))[:3])[:600]}" if lines else ""
    return ""


def gpus_seen(backend: str) -> int:
    if backend == "tensorflow":
        return len(sys.modules[backend].config.list_physical_devices("GPU"))
    return len(sys.modules[backend].devices()) if backend == "jax" else sys.modules[backend].cuda.device_count()


def usable_gpu(backend: str, index: int) -> tuple[str, str] | None:
    """The number and model of the GPU that the back end will use."""
    if backend == "tensorflow":
        import tensorflow as tf

        if not (gpus := tf.config.get_visible_devices("GPU")):
            return None
        with contextlib.suppress(RuntimeError):  # Raised once TensorFlow has run an operation.
            tf.config.set_visible_devices(gpus[index % len(gpus)], "GPU")
        gpu = tf.config.get_visible_devices("GPU")[0]
        return gpu.name.rpartition(":")[2], tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")
    if backend == "jax":
        device = sys.modules["jax"].devices()[0]
        return (str(device.id), device.device_kind) if device.platform == "gpu" else None
    cuda = sys.modules["torch"].cuda
    return (str(cuda.current_device()), cuda.get_device_name()) if cuda.is_available() else None
