"""What only watches a run: its figures on the server, the dashboard, and the driver's progress and report."""
