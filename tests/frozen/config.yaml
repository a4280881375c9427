# Four bits, with a wider body
weights: int4/channel
activations: uint4
delay: 100
freeze_bn_delay: 2e3
overrides:
  Body.*:
    weights: int8
    delay: 5
  0: float
