import numpy as np

import multiquant as mq
from multiquant import nn

x = np.linspace(-1, 1, 32).reshape(8, 4)
q = mq.calibrate(mq.quantize(nn.Linear(4, 2), example=x), x)
mq.save(q, "q.safetensors")
assert (mq.predict(mq.load("q.safetensors"), x) == mq.predict(q, x)).all()

mq.save(nn.Linear(4, 2), "plain.safetensors")
plain = mq.load("plain.safetensors", into=nn.Linear(4, 2))
