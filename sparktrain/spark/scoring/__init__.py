"""`predict` and `evaluate` on the executors."""
