"""From a Keras model to an emulated Cortex-M4: quantize, export to C, build, run, and compare.

    python examples/cortex_m/keyword_spotting.py MODEL.keras DATA.npz [--bits 4] [--out FOLDER]

DATA.npz has inputs `x` and class labels `y`. Every other sample calibrates, and the rest are run on the core.
docs/c.md says where the keyword model comes from, and which Arm tools this needs.
"""

import argparse
import os
import sys
from pathlib import Path

import emulator
import numpy as np

import multiquant as mq

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", type=Path)
parser.add_argument("data", type=Path)
parser.add_argument("--bits", type=int, choices=range(2, 9), default=8, help="of the weights")
parser.add_argument("--out", type=Path, default=Path("build"), help="the folder for kws.c and kws.h")
args = parser.parse_args()
if missing := [*emulator.missing_tools(), *(str(path) for path in (args.model, args.data) if not path.is_file())]:
    sys.exit(f"Cannot find {', '.join(missing)}. docs/c.md says what this example needs.")

os.environ["MULTIQUANT_BACKEND"] = "tensorflow"
mq.seed(0)  # loads the backend, which sets Keras up
import keras  # noqa: E402

model, data = keras.saving.load_model(args.model, compile=False), np.load(args.data)
x, x_test, y_test = np.float32(data["x"][::2]), np.float32(data["x"][1::2]), data["y"][1::2].ravel()
q = mq.quantize(model, mq.Config(f"int{args.bits}/channel", target="c"), example=x[:1])
q = mq.calibrate(q, x) if args.bits == 8 else mq.refine(q, x)

args.out.mkdir(parents=True, exist_ok=True)
report = mq.export(q, args.out / "kws.c", check=x_test)
print(report)

(port,), (scores,) = report.inputs, report.outputs
result = emulator.run(report, [emulator.as_codes(port, x_test)], "M4")
on_core = (result.outputs[0].astype(np.float32) - scores.zero_point) * np.float32(scores.scale)
identical = np.mean(on_core == mq.predict(q, x_test))
print(f"On an emulated Cortex-M4, {identical:.2%} of outputs are identical to mq.predict's.")
print(f"A run takes {result.instructions:,} instructions, and code and constants take {result.flash:,} bytes.")
accuracies = (np.mean(y.argmax(1) == y_test) for y in (on_core, mq.predict(model, x_test)))
print("Accuracy is {:.1%} on the core, and {:.1%} in float.".format(*accuracies))
sys.exit(int(identical < 1))
