"""Training on a few machines with no cluster: one process serves the weights, and the others train."""

from sparktrain.nodes.node import Node

__all__ = ["Node"]
