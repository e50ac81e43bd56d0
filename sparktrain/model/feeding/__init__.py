"""How a model takes a batch: its size, its length, and any preprocessing."""
