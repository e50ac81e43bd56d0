"""Keras layers that work with the weight server. Importing this lets Keras itself open a file that holds one."""

from sparktrain.model.embedding import ServerEmbedding

__all__ = ["ServerEmbedding"]
