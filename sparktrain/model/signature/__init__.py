"""Works out which tensors a model takes and gives."""
