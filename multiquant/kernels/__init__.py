"""Fused CPU kernels on NumPy views, for the frameworks that do not fuse operations themselves.

Each repeats a composed definition in multiquant.quant, and conformance holds it to the same bits.
Import these modules at first use, since numba is slow to load.
"""
