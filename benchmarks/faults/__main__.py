"""10,000 seeded runs under kills, stalls, sick hosts, lost and repeated messages and failed writes.

It exits with 1 if one fails. `--replay SEED` runs one again, and prints its faults and its failure.
"""

import argparse
import time
from collections import Counter

from benchmarks.faults.scenario import simulate, surroundings
from benchmarks.faults.world import World


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    with surroundings():
        if options.replay is not None:
            world = World(options.replay)
            try:
                simulate(world)
            finally:
                print("\n".join(world.log))
            return 0

        met, failed, began = Counter[str](), 0, time.monotonic()
        for seed in range(options.seeds):
            world = World(seed)
            try:
                simulate(world)
            except Exception as error:
                failed += 1
                print(f"seed {seed}: {error!r}", flush=True)
            met += world.met
    for fault, count in sorted(met.items()):
        print(f"{fault:20}{count:>9,}")
    print(f"{failed} of {options.seeds:,} seeds failed, in {time.monotonic() - began:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
