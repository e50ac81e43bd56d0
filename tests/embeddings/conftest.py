from tests.support.scripted import run

__all__ = ["run"]
