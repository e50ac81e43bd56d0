"""Stand-ins for NVIDIA's driver and for a framework on it."""

import os
import secrets

from sparktrain.model.devices import UnusableError


def nvidia_smi(folder, count=0, *, script=None):
    """Returns a PATH that has it. No two get the same UUIDs, since all processes of a host share their holds."""
    script = script or "\n".join(f"echo {number}, GPU-{secrets.token_hex(8)}" for number in range(count))
    (path := folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


class Cuda:
    """Like CUDA, it reads CUDA_VISIBLE_DEVICES once, when it is first used."""

    with_cuda = "its CUDA build"

    def __init__(self, present=2):
        self.present, self.seen, self.current, self.may_move, self.fault = present, None, 0, True, None

    def __call__(self):
        return self

    def count(self):
        if self.seen is None:
            every = list(map(str, range(self.present)))
            self.seen = [
                one for one in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(every)).split(",") if one in every
            ]
        return len(self.seen)

    def use(self, position):
        if self.fault:
            raise UnusableError(self.fault)
        if position is not None and self.may_move:
            self.current = position
        return self.current, f"card {self.seen[self.current]}"

    def why_none(self):
        return "no CUDA in this build"
