"""Ports and texts for runs without Spark."""

import random
import socket

WORDS = ["the", "kettle", "sings", "while", "a", "grey", "cat", "dreams", "of", "café", "crème", "и", "чай"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def small_text(lines=400):
    """A model can learn how its words are spelled, and nothing more."""
    rng = random.Random(0)
    return "".join(f"ROMEO: {' '.join(rng.choices(WORDS, k=6))}\n" for _ in range(lines))
