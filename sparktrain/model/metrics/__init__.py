"""A model's metrics, as sums over rows that were trained or scored apart."""
