"""Checks the worker on this machine's GPU, or on its CPU if it has none. It needs no Spark, Java or network."""
