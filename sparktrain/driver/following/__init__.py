"""Follows a run as it trains: its epochs, their callbacks, and what the user and MLflow are told."""
