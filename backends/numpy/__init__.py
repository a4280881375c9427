"""The NumPy backend. It has only the required part of the contract."""

from multiquant.backend_api import RequiredOps, RequiredRuntime

from . import ops, runtime

OPS: RequiredOps = ops
RUNTIME: RequiredRuntime = runtime
