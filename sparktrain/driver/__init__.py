"""One run on the driver: its server, its checkpoints, its progress, and the model that it leaves."""
