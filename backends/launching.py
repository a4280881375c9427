"""For the frameworks that must join their distributed job as soon as they are loaded."""

import os

_JOINED_BY = "MULTIQUANT_JOINED_BY"


def is_worker_process() -> bool:
    """Whether this process is the worker itself, and not a child that has inherited its environment."""
    return os.environ.setdefault(_JOINED_BY, str(os.getpid())) == str(os.getpid())
