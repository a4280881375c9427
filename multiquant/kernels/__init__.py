"""Fused CPU kernels in numba, on NumPy views, for frameworks that do not fuse operations themselves.

Each kernel repeats a composed definition in `quant`, and tests hold the two to the same bits. Backends import only
`fused`, which loads the other modules at first use, because numba is slow to load and may be absent.

`fused` checks a call and connects it to the framework's gradients. `passes` runs a forward or backward pass, from
the `loops` over whole tensors and the arithmetic on scales in `grids`. `tiling` and `openmp` spread loops over
threads.
"""
