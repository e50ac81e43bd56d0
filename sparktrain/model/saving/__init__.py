"""A model's `.keras` file, and whether the model comes back from it."""
