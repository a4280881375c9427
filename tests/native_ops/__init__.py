"""Each framework's own spelling of the ops of vision, audio and recurrent models.

A module's `CASES` maps a name to a function of a random generator, which gives a native model and a sample's shape.
"""

from helpers import native


def given(argument, function):
    return native(lambda x: function(x, argument))


def whole(g, low, high):
    return int(g.integers(low, high + 1))


def pair(g, low, high):
    return whole(g, low, high), whole(g, low, high)


def one_of(g, *options):
    return options[g.integers(len(options))]


SEQUENCE, VECTOR = (5, 4), (6,)
