"""A model's own optimizers: their options, their state and their schedules."""
