"""Tries a model before a fit, and refuses one that workers would train otherwise than Keras does."""
