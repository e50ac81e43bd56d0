"""examples/char_rnn with its default settings, by its own commands: in one process, as ps and workers, and on Spark."""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "char_rnn"
MODES = ("one", "nodes", "spark")
SAMPLE_CHARACTERS = 2000
RUN_SECONDS = 3600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to train.py.")
    parser.add_argument("--data_dir", type=Path, default=EXAMPLE / "data" / "tinyshakespeare")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--seeds", nargs="+", default=["1"])
    options, extra = parser.parse_known_args()
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, TF_CPP_MIN_LOG_LEVEL="3")

    for seed in options.seeds:
        reference = None
        for mode in options.modes:
            with tempfile.TemporaryDirectory() as folder:
                seconds = train(mode, options.data_dir.absolute(), folder, ["--seed", seed, *extra])
                loss, words, known = judge(Path(folder, "save"), options.data_dir, int(seed))
            reference = loss if mode == "one" else reference
            behind = f" ({loss / reference - 1:+.1%})" if reference and mode != "one" else ""
            print(
                f"seed {seed}, {mode}: {seconds:.0f} s, held-out loss {loss:.4f}{behind}, "
                f"{known / words:.0%} of {words} sampled words are in the text",
                flush=True,
            )


def train(mode: str, data: Path, folder: str, extra: list[str]) -> float:
    """Returns the seconds from the start of the first process to the end of the last."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables = {"PYTHON": sys.executable, "DATA_DIR": str(data), "PORT": str(free.getsockname()[1])}
    direct = [sys.executable, EXAMPLE / "train.py", "--data_dir", data]
    command = {"one": direct, "spark": [*direct, "--spark"], "nodes": [EXAMPLE / "launch.sh", "--save_dir", "save"]}
    started = time.monotonic()
    subprocess.run(
        [*command[mode], *extra],
        cwd=folder,
        env=os.environ | variables,
        stdout=sys.stderr,
        check=True,
        timeout=RUN_SECONDS,
    )
    return time.monotonic() - started


def judge(save: Path, data: Path, seed: int) -> tuple[float, int, int]:
    """The saved model's held-out loss; how many words sample.py writes with it, and how many of those the text has."""
    sys.path.insert(0, str(EXAMPLE))
    import reading
    import saves
    from corpus import Corpus

    rows = Corpus.open(data, 1).rows([0], saves.Config.read(save).seq_length, held_out=True)
    loss = saves.load_model(save).evaluate(*rows, batch_size=256, verbose=0)
    command = [sys.executable, EXAMPLE / "sample.py", "--save_dir", save, "-n", SAMPLE_CHARACTERS, "--seed", seed]
    sampled = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, timeout=600).stdout
    words, known = words_of(sampled), set(words_of(reading.read(data)))
    return loss, len(words), sum(word in known for word in words)


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)*", text.lower())


if __name__ == "__main__":
    main()
