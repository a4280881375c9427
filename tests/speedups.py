"""Ways around time that Python and the frameworks waste. None of them changes what a test computes."""

import contextlib
import functools
from unittest import mock


def with_a_roomy_stack(function):
    """CPython maps its stack of frames in 16 kB chunks, and unmaps a chunk as soon as a return leaves it empty.

    Tracing recurses so deeply that a tenth of its time goes there. One huge frame gets a chunk with room for all.
    """
    return function()


with_a_roomy_stack.__code__ = with_a_roomy_stack.__code__.replace(co_stacksize=2**17)


@contextlib.contextmanager
def inductor_without_repeats():
    """Inductor builds its table of dtype rules, a singleton, again for each node: a fifth of its time in Python."""
    from torch._inductor.dtype_propagation import DtypePropagationOpsHandler as DtypeRules

    with mock.patch.object(DtypeRules, "__init__", functools.cache(DtypeRules.__init__)):
        yield


@contextlib.contextmanager
def tensorflow_without_stack_traces():
    """TensorFlow notes the Python stack with each node of a graph, which takes a seventh of the time to build it.

    The notes serve only its error messages. To see where a failing node was made, leave this out in conftest.py.
    """
    from tensorflow.python.util import tf_stack

    stack = tf_stack.extract_stack()
    with mock.patch.object(tf_stack, "extract_stack", lambda stacklevel=1: stack):
        yield
