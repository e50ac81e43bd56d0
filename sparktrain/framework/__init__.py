"""What the package needs of a deep-learning framework, as protocols. `model/` implements them for Keras."""
