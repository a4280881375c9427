"""The order of the steps, and each block's place in the arena."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence

from ..memory_plan import Buffer, aligned, offsets_for
from .plan import Block, Task


@dataclasses.dataclass(frozen=True)
class Arena:
    tasks: Sequence[Task]
    offsets: dict[Block, int]

    @property
    def size(self) -> int:
        return max(offset + aligned(block.size) for block, offset in self.offsets.items())


def arena_for(tasks: Sequence[Task], inputs: Sequence[Block], kept: Collection[Block]) -> Arena:
    """The smaller arena of two orders. The `kept` blocks are outputs and state, which last to the end."""
    orders = dict.fromkeys([tuple(tasks), _frugal_order(tasks, inputs, kept)])
    return min((_placed(order, inputs, kept) for order in orders), key=lambda arena: arena.size)


def _frugal_order(tasks: Sequence[Task], inputs: Sequence[Block], kept: Collection[Block]) -> tuple[Task, ...]:
    """Always the step that adds least to the live bytes, of those whose inputs are there."""
    readers = Counter(block for task in tasks for block in set(task.reads))
    made, pending, order = set(inputs), list(tasks), []

    def growth(task: Task) -> int:
        freed = {block for block in task.reads if readers[block] == 1 and block not in kept}
        return task.writes[0].size - sum(block.size for block in freed)

    while pending:
        order.append(task := min((task for task in pending if made.issuperset(task.reads)), key=growth))
        pending.remove(task)
        made.update(task.writes)
        readers.subtract(set(task.reads))
    return tuple(order)


def _placed(tasks: Sequence[Task], inputs: Sequence[Block], kept: Collection[Block]) -> Arena:
    buffers = {block: Buffer(block.size, 0, 0) for block in inputs}
    for time, task in enumerate(tasks, 1):
        for block in (*task.reads, *task.writes):
            buffers.setdefault(block, Buffer(block.size, time, time)).last = time
    for block in kept:
        buffers[block].last = len(tasks) + 1
    index = {block: number for number, block in enumerate(buffers)}
    leads = {
        (index[task.writes[0]], index[block]): lead
        for time, task in enumerate(tasks, 1)
        for block, lead in task.leads.items()
        if buffers[block].last == time
    }
    return Arena(tasks, dict(zip(buffers, offsets_for(list(buffers.values()), leads), strict=True)))
