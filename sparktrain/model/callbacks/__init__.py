"""Keras's callbacks, on the driver."""
