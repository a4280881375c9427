"""What a rule knows of the node that it translates."""

import dataclasses
from collections.abc import Container
from typing import Any

import numpy as np

from ...backend_api import Function, Tensor
from ..native.arguments import Attrs, require
from ..native.recorder import Recorder
from .program import Step
from .variables import Variables


@dataclasses.dataclass(frozen=True)
class Call:
    """A rule takes this and the operands, which are symbols, arrays or None. It has to read each attribute.

    Attributes:
        stored: The ids of the arrays that the file holds, which do not depend on the inputs' sizes.
    """

    step: Step
    attrs: Attrs
    recorder: Recorder
    variables: Variables
    stored: Container[int]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attrs.get(name, default)

    def require(self, name: str, default: Any, *others: Any) -> Any:
        require(name, value := self.get(name, default), default, *others)
        return value

    def ignore(self, *names: str) -> None:
        """For attributes that cannot change the result."""
        self.attrs.read.update(names)

    def is_stored(self, x: Any) -> bool:
        return id(x) in self.stored and x.dtype == np.float32

    def variable(self, role: str, x: Tensor, convert: Function = lambda x: x) -> Tensor:
        """`convert(x)`, which becomes a variable of the current layer if the file holds `x`.

        Nodes share a matrix if they do so in the file, but not a vector, since exporters merge any that are equal.
        """
        if x is None or not self.is_stored(x):
            return None if x is None else convert(x)
        key = (
            (id(x), role)
            if x.ndim > 1 and role == "weight" and sum(size > 1 for size in x.shape) > 1
            else (self.step, role)
        )
        name = self.variables.name_of(key) or self.variables.add(key, self.recorder.stack[-1].path, role, convert(x))
        return self.recorder.symbol(name, self.variables.values[name])
