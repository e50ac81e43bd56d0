"""What the package needs of a deep-learning framework, as protocols. `model/` has them for Keras and PyTorch."""
