"""Feed a trainer several batches at a time, which spreads the cost of gathering them and of sending them to a GPU."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sparktrain.data.feeding import Feeder
from sparktrain.framework.training import Feed

CHUNK_STEPS = 32
CHUNK_BYTES = 16 << 20


def steps_in_chunk(feeder: Feeder, batch_size: int) -> int:
    # A transform is promised one batch at a time, and sequences are padded to the longest of their own batch.
    if feeder.transform or feeder.preprocess or feeder.signature.ragged:
        return 1
    row_bytes = sum(field.size * np.dtype(field.dtype).itemsize for field in feeder.signature.fed if not field.ragged)
    return max(1, min(CHUNK_STEPS, CHUNK_BYTES // (batch_size * max(row_bytes, 1))))


def chunks_of(feeder: Feeder, feed: Feed, rows: int, size: int, *, ahead: bool) -> Iterator[list[np.ndarray]]:
    """`rows` rows, `size` at a time. With `ahead`, a thread gathers the next while the device works on these."""
    sizes = [min(size, rows - start) for start in range(0, rows, size)]

    def take(count: int) -> list[np.ndarray]:
        return feeder(feed(count), training=True)

    if not ahead or len(sizes) < 2:
        yield from map(take, sizes)
        return
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(take, sizes[0])
        for count in sizes[1:]:
            ready, coming = coming, pool.submit(take, count)
            yield ready.result()
        yield coming.result()
