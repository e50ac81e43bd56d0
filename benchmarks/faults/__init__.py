"""A seeded simulation of whole fits under faults, in one thread and on a clock of its own.

The driver, the client, the Flask app, the run's state, the triage of executors and the storage protocol are the
product's. Processes, sockets, the disk and the workers' training are simulated.
"""
