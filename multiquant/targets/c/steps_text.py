"""The C text of the calls and their constants."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...backend_api import Array
from . import kernel_files
from .names import comment
from .plan import Block, Call, Place, Table, Task

_WORD, _LINE = 4, 120
_PER_LINE = {1: 24, 2: 16, 4: 8, 8: 4}


def array_text(name: str, items: Array, weight_sums: Array | None = None) -> str:
    numbers = list(map(str, items.ravel().tolist()))
    count = _PER_LINE[items.itemsize]
    if weight_sums is not None:
        numbers, count = [f"BIAS({x}, {total})" for x, total in zip(numbers, weight_sums.tolist(), strict=True)], 5
    lines = [", ".join(numbers[start : start + count]) for start in range(0, len(numbers), count)]
    body = lines[0] if len(lines) == 1 and len(lines[0]) < _LINE // 2 else "\n    " + ",\n    ".join(lines) + "\n"
    alignment = " WORD_ALIGNED" * (items.itemsize < _WORD)
    return f"static const int{8 * items.itemsize}_t {name}[{len(numbers)}]{alignment} = {{{body}}};"


def _leaves(fields: Any) -> Iterator[Any]:
    if isinstance(fields, dict):
        for value in fields.values():
            yield from _leaves(value)
    else:
        yield fields


def most_bytes(calls: Sequence[Call]) -> int:
    """The most flash that the calls' constants can take with any ranges, apart from the weights."""
    leaves = [leaf for call in calls for leaf in _leaves(call.fields)]
    return _WORD * len(leaves) + sum(_in_words(x.most_bytes) for x in leaves if isinstance(x, Table))


def _in_words(size: int) -> int:
    return -(-size // _WORD) * _WORD


class StepsText:
    """Equal tables are written once.

    Attributes:
        definitions: The tables and the structs, in the order of their first use.
        flash_bytes: Their size on a 32-bit machine.
    """

    def __init__(self, offsets: Mapping[Block, int]) -> None:
        self.definitions: list[str] = []
        self.flash_bytes = self._count = 0
        self._offsets, self._tables = offsets, dict[tuple[Any, ...], str]()

    def statements(self, tasks: Sequence[Task]) -> list[str]:
        found = []
        for task in tasks:
            self.definitions += ["", comment(task.title)]
            for call in task.calls:
                self._count += 1
                self._define(f"step{self._count}", call)
                found.append(f"{call.kernel}(bytes, &step{self._count}); {comment(task.title)}")
        return found

    def _define(self, name: str, call: Call) -> None:
        kind, structs = kernel_files.argument_of(call.kernel), kernel_files.structs_of(call.kernel)

        def text(value: Any, kind: str) -> str:
            if kind in structs:
                return "{" + ", ".join(text(value[field], inner) for field, inner in structs[kind].items()) + "}"
            self.flash_bytes += _WORD
            if isinstance(value, Table):
                return self._table(value)
            return str(self._offsets[value.block] + value.offset if isinstance(value, Place) else int(value))

        # A tilde stands for a space at which no line may end.
        items = [f"/*~{field}~*/~{text(call.fields[field], inner)}" for field, inner in structs[kind].items()]
        joined = ", ".join(item.replace(" ", "~") for item in items)
        lines = textwrap.wrap(joined, _LINE - 4, break_long_words=False, break_on_hyphens=False)
        self.definitions.append(
            f"static const {kind} {name} = {{\n    " + "\n    ".join(lines).replace("~", " ") + "\n};"
        )

    def _table(self, table: Table) -> str:
        sums = table.weight_sums
        key = (table.items.dtype, table.items.tobytes(), None if sums is None else sums.tobytes())
        if key not in self._tables:
            self._tables[key] = name = f"table{len(self._tables) + 1}"
            self.definitions.append(array_text(name, table.items, sums))
            self.flash_bytes += _in_words(table.items.nbytes)
        return self._tables[key]
