"""How pushes are checked, gathered in groups and merged into the weights."""
