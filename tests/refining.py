"""Data and measures for the tests of `refine` and `search`."""

import warnings

import numpy as np
from helpers import random, with_state

import multiquant as mq
from multiquant import nn


def correlated(count, *shape, seed=0):
    """Samples that are mostly mixtures of three patterns, so that one weight can make up for another's error."""
    patterns = random(3, np.prod(shape), seed=99)
    x = random(count, 3, seed=seed) @ patterns + 0.05 * random(count, np.prod(shape), seed=seed + 1) + 0.5
    return x.reshape(count, *shape).astype(np.float32)


def decibels(expected, found):
    return 10 * np.log10(np.sum(np.square(expected, dtype=float)) / np.sum(np.square(found - expected, dtype=float)))


def quietly(function, *args, **kwargs):
    """For models that are meant to be far from their float selves."""
    with warnings.catch_warnings(action="ignore", category=mq.AccuracyWarning):
        return function(*args, **kwargs)


def conv_net():
    """For samples of (6, 6, 3). Its BatchNorm has a negative and a dead channel."""
    net = nn.Sequential(
        nn.Conv2d(3, 6, 3, padding="same", bias=False),
        nn.BatchNorm(6),
        nn.ReLU(),
        nn.Conv2d(6, 6, 3, stride=2, padding="same", groups=6),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(54, 5),
    )
    norm = {"1.weight": [1, -0.7, 0, 2, 0.4, 1], "1.bias": random(6), "1.running_mean": random(6, seed=1) / 4}
    return with_state(net, norm | {"3.bias": random(6, seed=2) / 4, "6.bias": random(5, seed=3) / 4}).eval()


def gain(net, make, x, test):
    """The refined model, and by how many decibels it beats the calibrated one on unseen samples."""
    expected = mq.predict(net, test)
    calibrated, refined = quietly(mq.calibrate, make(), x), quietly(mq.refine, make(), x)
    found = [decibels(expected, quietly(mq.predict, q, test)) for q in (calibrated, refined)]
    return refined, found[1] - found[0]
