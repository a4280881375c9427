"""An exported file's inputs and outputs."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of an exported file. An integer code represents (code - zero_point) * scale."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    scale: float | None = None
    zero_point: int = 0
