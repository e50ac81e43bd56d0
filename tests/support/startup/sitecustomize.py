"""Halves the time that a process of the suite takes to import Keras. conftest.py puts this folder on PYTHONPATH."""

import contextlib
import gc
import importlib.machinery
import os
import sys

# What each package imports only if it happens to be installed. The tests can still import these afterwards.
OPTIONAL = {"tensorflow": ["jax", "scipy"], "keras": ["IPython", "matplotlib", "sklearn"]}


@contextlib.contextmanager
def importing(package):
    hidden, collecting = [name for name in OPTIONAL[package] if name not in sys.modules], gc.isenabled()
    sys.modules.update(dict.fromkeys(hidden))
    gc.disable()
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        # These half a million objects are never garbage. PySpark would walk through them after every task.
        gc.freeze()
        if collecting:
            gc.enable()


class LeanImports:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in OPTIONAL and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            spec.loader.exec_module = importing(name)(spec.loader.exec_module)
            return spec
        return None


sys.meta_path.insert(0, LeanImports)

if "PYTHON_WORKER_FACTORY_SECRET" in os.environ:
    # A worker takes the installed PySpark, which is compiled, before Spark's zip of the same sources.
    sys.path.sort(key=lambda entry: entry.endswith(("pyspark.zip", "-src.zip", ".jar")))
