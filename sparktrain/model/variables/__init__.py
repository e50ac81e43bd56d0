"""A model's weights, and the other state that a copy of it needs."""
