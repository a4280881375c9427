"""Runs a loop on the framework's own OpenMP threads.

A second thread pool would wait for cores on which the framework's threads still spin, and a callback into Python
would queue for the GIL. So the function that OpenMP calls is written here in LLVM IR.

MULTIQUANT_OPENMP=0 switches this off, and runs each loop on the calling thread.
"""

import os
import types
from typing import Any

from llvmlite import ir
from numba import njit
from numba.core import cgutils
from numba.core import types as kinds
from numba.extending import intrinsic

from .compiling import OPTIONS, kernel

ENABLED = os.environ.get("MULTIQUANT_OPENMP", "").strip() != "0"

_ADDRESS, _UNSIGNED = ir.IntType(8).as_pointer(), ir.IntType(32)
_BODY = ir.FunctionType(ir.VoidType(), [_ADDRESS])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_BODY.as_pointer(), _ADDRESS, _UNSIGNED, _UNSIGNED])


def _borrowed(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """An array without its reference count, which the threads would contend for."""
    if not isinstance(kind, kinds.Array):
        return value
    array = context.make_array(kind)(context, builder, value)
    array.meminfo = array.meminfo.type(None)
    return array._getvalue()


def _write_body(context: Any, module: Any, compiled: Any, shared_type: Any) -> Any:
    """Emit the function that each thread runs: it takes shares of the tasks until none is left.

    All threads see one struct of (next share, failed, shares, tasks, *arguments).
    """
    body = ir.Function(module, _BODY, module.get_unique_name("openmp_body"))
    body.linkage = "internal"
    builder = ir.IRBuilder(body.append_basic_block())
    shared = builder.bitcast(body.args[0], shared_type.as_pointer())
    fields = [cgutils.gep_inbounds(builder, shared, 0, index) for index in range(len(shared_type))]
    shares, tasks, *arguments = [builder.load(field) for field in fields[2:]]
    take, work, end = (body.append_basic_block() for _ in range(3))
    builder.branch(take)
    builder.position_at_end(take)
    share = builder.atomic_rmw("add", fields[0], shares.type(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", share, shares), work, end)
    builder.position_at_end(work)
    ends = [builder.sdiv(builder.mul(at, tasks), shares) for at in (share, builder.add(share, shares.type(1)))]
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, ends + arguments)
    builder.atomic_rmw("or", fields[1], builder.zext(status.is_error, shares.type), "monotonic")
    builder.branch(take)
    builder.position_at_end(end)
    builder.ret_void()
    return body


@intrinsic
def _launch(typing: Any, entry: Any, threads: Any, shares: Any, tasks: Any, loop: Any, arguments: Any) -> Any:
    """Run `loop` over all tasks. Returns 0, unless the loop raised an error."""
    compiled = loop.dispatcher.get_compile_result(loop.get_call_type(typing, (kinds.intp, kinds.intp, *arguments), {}))

    def build(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        address, threads_value, share_count, task_count, _, packed = operands
        pairs = zip(arguments, cgutils.unpack_tuple(builder, packed), strict=True)
        values = [share_count.type(0), share_count.type(0), share_count, task_count]
        fields = cgutils.make_anonymous_struct(builder, values + [_borrowed(context, builder, *pair) for pair in pairs])
        shared = cgutils.alloca_once_value(builder, fields)
        context.add_linking_libs([compiled.library])
        body, data = _write_body(context, builder.module, compiled, fields.type), builder.bitcast(shared, _ADDRESS)
        with builder.if_else(builder.icmp_signed(">", share_count, share_count.type(1))) as (together, alone):
            with together:
                entry = builder.inttoptr(address, _GOMP_PARALLEL.as_pointer())
                builder.call(entry, [body, data, builder.trunc(threads_value, _UNSIGNED), _UNSIGNED(0)])
            with alone:
                builder.call(body, [data])
        return builder.load(cgutils.gep_inbounds(builder, shared, 0, 1))

    return kinds.intp(kinds.intp, kinds.intp, kinds.intp, kinds.intp, loop, arguments), build


_loop: Any = None  # each copy of `_run` gets its own loop under this name


def _run(entry: int, threads: int, shares: int, tasks: int, *arguments: Any) -> None:
    if _launch(entry, threads, shares, tasks, _loop, arguments):
        raise MemoryError("A fused kernel could not allocate its rows.")


def parallel_loop(loop: Any) -> Any:
    """Turn `loop(first task, task after the last, *arguments)` into a kernel that takes the arguments of `_run`.

    `entry` is the address of GOMP_parallel. It is not used if there is only one share.
    """
    if not ENABLED:  # then none of the LLVM code above is even compiled
        serial = kernel(loop)
        return lambda entry, threads, shares, tasks, *arguments: serial(0, tasks, *arguments)
    # numba caches by name and file, and never finds a closure again. So copy `_run` under the loop's name and file.
    code = _run.__code__.replace(co_filename=loop.__code__.co_filename, co_firstlineno=loop.__code__.co_firstlineno)
    copy = types.FunctionType(code, globals() | {"_loop": njit(**OPTIONS)(loop)}, loop.__name__)
    copy.__qualname__ = f"shared_{loop.__name__}"
    return kernel(copy)
