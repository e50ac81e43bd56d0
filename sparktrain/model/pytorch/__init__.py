"""A plain PyTorch module behind the protocols of `framework/`. Nothing here imports Keras."""
