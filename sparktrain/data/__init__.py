"""Rows on their way to a model: checked, packed into records, and fed. Nothing here imports Keras."""
