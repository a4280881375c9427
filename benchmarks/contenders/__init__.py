"""One way each of training the benchmarks' nets. A peer's runs in an environment without multiquant.

`brevitas_rounding` and `resnets` serve low_bit.py. Each other module has `train(job, x, y, tick)`, which calls
`tick()` before every step and returns, by the name of a setting, a function from images to scores.
"""
