"""The Keras side of embedding tables. Their layer is in `model/embedding.py`."""
