import subprocess
import sys

PROGRAM = """
import gc, sys, types, weakref
from sparktrain import heap

class Model:
    def __init__(self):
        self.cycle = self

def imports(count):
    with heap.importing():
        sys.modules.update({f"m{count}_{n}": types.ModuleType("m") for n in range(count)})
    assert gc.isenabled()

before = gc.get_freeze_count()
imports(3)
assert gc.get_freeze_count() == before
imports(1000)
assert gc.get_freeze_count() > before + 1000

built = weakref.ref(model := Model())
imports(4)
del model
gc.collect()
assert built() is None
"""


def test_a_framework_is_hidden_from_the_collector_and_a_later_model_is_not():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


def test_an_import_does_not_keep_what_its_caller_comes_to_hold():
    script = """
import gc, weakref, types, sys
from sparktrain import heap

class Model:
    pass

def task():
    with heap.importing():
        sys.modules.update({f"m{n}": types.ModuleType("m") for n in range(heap.FRAMEWORK_MODULES + 1)})
        garbage = [sys._getframe()]
        garbage.append(garbage)
        del garbage
    model = Model()
    return weakref.ref(model)

model = task()
gc.collect()
assert gc.get_freeze_count() and model() is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)
