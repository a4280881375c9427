import multiquant as mq
from multiquant import nn
from multiquant.compat import contrib_quantize
from multiquant.compat import tensorlayer as tl

net = nn.Sequential(
    tl.BinaryConv2d(16, (3, 3), (2, 2), name="conv1"),
    nn.BatchNorm(16),
    tl.Sign(),
    nn.Flatten(),
    tl.QuanDense(10, bitW=4, bitA=8),
    contrib_quantize.MovingAvgQuantize(ema_decay=0.9),
)
train, test = mq.datasets.digits()
mq.fit(net, train, epochs=4, lr=0.01)
assert mq.evaluate(net, test)["accuracy"] > 0.8
assert len(tl.get_variables_with_name(net, "conv1")) == 2

rewrite = contrib_quantize.build(
    "graph_rewriter { quantization { delay: 100 weight_bits: 4 } }",
    'quant_configs { op_name: "1" quant_op_name: "q" fixed_range: true min: -6 max: 6 delay: 0 }',
)
q = rewrite(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), example=train[0][:1])
assert mq.summary(q).rows[-1]["activations"] == "uint8/fixed(-6,6)"
