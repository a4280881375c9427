"""The architectures of the census, in one module for each framework. Each module has `MODELS` and `with_statistics`."""

import dataclasses
from collections.abc import Callable

import numpy as np

# For each BatchNorm. At 0, a deep net with random weights magnifies any noise until it fills the output.
OFFSET = 1.5


@dataclasses.dataclass(frozen=True)
class Entry:
    """`values` is "normal", "pixels" (0 to 255, as uint8) or "tokens". `has_attention` covers LayerNorm too."""

    build: Callable
    shape: tuple[int, ...]
    source: str
    values: str = "normal"
    has_attention: bool = False

    def samples(self, count, seed):
        """Noise with a level of its own in each sample, so that pooling does not make all samples alike."""
        rng, shape = np.random.default_rng(seed), (count, *self.shape)
        if self.values == "tokens":
            return rng.integers(0, 50, shape)
        each = (count, *[size if size <= 4 else 1 for size in self.shape])
        x = rng.normal(size=shape) * rng.uniform(0.4, 0.8, each) + rng.uniform(-0.6, 0.6, each)
        return np.clip(x * 64 + 128, 0, 255).astype(np.uint8) if self.values == "pixels" else x.astype(np.float32)
