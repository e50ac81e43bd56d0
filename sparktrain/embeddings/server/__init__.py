"""The tables in the weight server: their store, their guards and their routes."""
