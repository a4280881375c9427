"""LiteRT's reference kernels, which are the nearest thing to TFLite Micro's where that is not installed."""

from ai_edge_litert.interpreter import OpResolverType

from . import litert


class Session(litert.Session):
    KERNELS = OpResolverType.BUILTIN_REF
