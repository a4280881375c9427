"""Stochastic rounding to whole numbers."""

import math

from .._base import checks
from ..backend_api import Tensor, backend_of, framework_of, record, recorded, static
from ..ops import attributes
from ..ops.arguments import as_float
from ..ops.record import Op
from . import affine, draws


def stochastic_round(x: Tensor, *, seed: int | None = None) -> Tensor:
    """Round down or up to an integer at random, so that the expected value is x.

    Formula: y = floor(x) + [u < x - floor(x)], with u uniform in [0, 1) for each value.
    Gradient: dy/dx is 1.
    Paper: Gupta et al. 2015, arXiv:1502.02551.

    Args:
        seed: If given, every call uses the same random numbers. Otherwise each call draws new ones, even in
            a compiled graph, from a stream that `mq.seed` controls.
    """
    if recorded(x):
        return record("stochastic_round", x, seed=seed)
    x = as_float(x)
    b = backend_of(x)
    values = b.cast(x, "float32")
    draw = _next_draw(framework_of(x)) if seed is None else b.asarray(_checked(seed))
    one, zero = b.asarray(1.0, values), b.asarray(0.0, values)
    return b.cast(affine.round_to_grid(values, one, zero, draw, -math.inf, math.inf, False), b.dtype(x))


@static
def _checked(seed: int) -> int:
    return checks.whole(seed, "seed", minimum=0) % 2**32


@static
def _loaded(framework: str) -> tuple[str, str]:
    names = f"{framework or 'numpy'}_runtime", f"{framework or 'numpy'}_counter"
    getattr(draws, names[0])
    return names


def _next_draw(framework: str) -> Tensor:
    names = _loaded(framework)
    runtime, counter = getattr(draws, names[0]), getattr(draws, names[1])
    draw = runtime.read(counter) + 1
    runtime.write(counter, draw)
    return draw


RECORDS = (
    Op(
        "stochastic_round",
        stochastic_round,
        attrs={"seed": attributes.optional(attributes.whole(0, 2**64))},
        is_estimator=True,
        is_random=True,
        infer=lambda x, seed=None: (x.shape, as_float(x).dtype),  # running the op would advance the counter
    ),
)
