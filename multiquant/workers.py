"""The processes that torchrun, msrun or TF_CONFIG has started to train one model together."""

from .backend_api import Workers, selection

__all__ = ["count", "index"]


def index() -> int:
    """This worker's number, from 0. Without a launcher it is 0."""
    return engine().index()


def count() -> int:
    """How many workers there are, on all machines. Without a launcher it is 1."""
    return engine().count()


def engine() -> Workers:
    return selection.part("workers")
