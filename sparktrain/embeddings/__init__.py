"""Embedding tables that the server holds. docs/explanation/architecture.md says where they plug in."""
