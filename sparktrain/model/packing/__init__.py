"""Packs a compiled model, so that another process can rebuild it."""
