"""Saved `.keras` files name this module as the home of `ServerEmbedding`, and Keras imports it to open them."""

from sparktrain.embeddings.layer import ServerEmbedding

__all__ = ["ServerEmbedding"]
