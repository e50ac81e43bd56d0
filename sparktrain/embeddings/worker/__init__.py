"""The tables on a worker: its cache of vectors, and the training that prefetches into it."""
