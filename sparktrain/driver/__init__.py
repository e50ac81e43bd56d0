"""One run on the driver. Start with run.py, which calls on the rest."""
