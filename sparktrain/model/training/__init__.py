"""A worker's copy of the model, and its training steps."""
