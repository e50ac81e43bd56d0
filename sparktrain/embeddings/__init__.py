"""Embedding tables that the server holds. docs/architecture.md names the one module that each process uses."""
