"""What travels between the processes of a run: tensors, their layout, and the fields around them."""
