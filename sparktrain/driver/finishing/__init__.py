"""A run's last steps, however it ends: its result, its saved model, its errors and signals."""
