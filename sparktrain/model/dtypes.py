"""How wide the back end's integers are."""

import keras


def x64_mode() -> str | None:
    """From Keras 3.16 on, PyTorch's tensors are cut down to 32 bits while this is "off"."""
    return keras.config.x64_mode() if hasattr(keras.config, "x64_mode") else None


def held_as(dtype: str) -> str:
    """A back end may cut 64-bit integers down without a word. Stored as it will hold them, large ones are refused."""
    if keras.backend.backend() == "jax" and dtype in ("int64", "uint64"):
        import jax

        return jax.dtypes.canonicalize_dtype(dtype).name
    if dtype in ("int64", "uint64") and x64_mode() == "off":
        return dtype.replace("64", "32")
    return dtype
