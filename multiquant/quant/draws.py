"""One counter variable per framework, for `stochastic_round` calls without a seed.

`<framework>_counter` and `<framework>_runtime` are created at first access, like the attributes of `primitives`.
"""

from typing import Any

import numpy as np

from .._base import rng
from ..backend_api import selection


def __getattr__(name: str) -> Any:
    framework, _, part = name.partition("_")
    if framework not in selection.BACKENDS or part not in ("counter", "runtime"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    runtime = selection.load(framework).RUNTIME
    counter = runtime.variable(np.array(rng.shared_stream()), trainable=False, buffer=True)
    rng.on_seed(lambda: runtime.write(counter, runtime.tensor(np.array(rng.shared_stream()))))
    globals().update({f"{framework}_runtime": runtime, f"{framework}_counter": counter})
    return globals()[name]
