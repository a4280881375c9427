"""How a variable of a native model was rearranged when it became a graph's."""

import dataclasses
import math

import numpy as np

from ..backend_api import Array, Shape

_MOST_AXES = 32


@dataclasses.dataclass(frozen=True)
class Transpose:
    shape: tuple[int, ...]  # to which the array is reshaped first
    axes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class NativeLayout:
    """A native variable's shape, and the transposes after which a last reshape gives the graph's variable."""

    shape: tuple[int, ...]
    transposes: tuple[Transpose, ...] = ()

    def transposed(self, shape: Shape, axes: Shape) -> "NativeLayout":
        """This layout with one more transpose, unless that moves only axes of size 1."""
        order = [axis for axis in axes if shape[axis] != 1]
        if order == sorted(order):
            return self
        return NativeLayout(self.shape, (*self.transposes, Transpose(tuple(shape), tuple(axes))))

    def differs_from(self, shape: Shape) -> bool:
        """Whether the graph's variable, which has `shape`, is laid out otherwise than the native one."""
        return bool(self.transposes) or self.shape != shape

    def to_graph(self, array: Array, shape: Shape) -> Array:
        for step in self.transposes:
            array = array.reshape(step.shape).transpose(step.axes)
        return array.reshape(shape)

    def to_native(self, array: Array) -> Array:
        for step in reversed(self.transposes):
            array = array.reshape([step.shape[axis] for axis in step.axes]).transpose(np.argsort(step.axes))
        return array.reshape(self.shape)

    def can_give(self, shape: Shape) -> bool:
        shapes = (self.shape, *(step.shape for step in self.transposes))
        return all(
            len(sizes) <= _MOST_AXES and min(sizes, default=0) >= 0 and math.prod(sizes) == math.prod(shape)
            for sizes in shapes
        ) and all(sorted(step.axes) == list(range(len(step.shape))) for step in self.transposes)


def has_equal_axes(shape: Shape) -> bool:
    """Whether some transpose moves the values of an array of this shape, and yet keeps the shape."""
    sizes = [size for size in shape if size != 1]
    return len(set(sizes)) < len(sizes)
