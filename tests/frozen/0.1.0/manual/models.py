import numpy as np

import multiquant as mq
from multiquant import nn, ops


class Centred(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.fc = nn.Linear(features, features)
        self.gain = nn.Parameter(np.ones(features))  # trained and saved
        self.centre = nn.Buffer(np.zeros(features))  # only saved

    def forward(self, x):
        if self.training:
            self.assign("centre", ops.mean(x, axis=0))
        return ops.relu(self.fc(x - self.centre)) * self.gain


model = Centred(4)
y = mq.to_numpy(model(np.ones((2, 4))))  # a module converts the arrays that it is called on
assert list(mq.parameters(model)) == ["gain", "fc.weight", "fc.bias"]
assert mq.state_dict(model)["centre"].tolist() == [1, 1, 1, 1]
