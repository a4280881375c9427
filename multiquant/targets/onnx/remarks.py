"""What users should know of an ONNX file. The names of the nodes stand for {}."""

_CURE = 'Use the target "onnxruntime" or "openvino".'
UNSIGNED_WEIGHTS = (
    "The weights of {} are stored as uint8, which is safe on every CPU. ONNX Runtime's fastest kernels take only int8, "
    f"and OpenVINO runs these layers in float. {_CURE}"
)
FLOAT_RESULT = f"The dense layer {{}} has a float result, so it is computed in float, which is slow. {_CURE}"
DYNAMIC = f"The dynamic range of {{}} is measured by float operators, and layers that read it run in float. {_CURE}"
FOUR_BITS = "ONNX Runtime 1.22 and earlier will not load this file, since the weights of {} are cast from 4 bits."
SCAN = 'OpenVINO will not run this file, since {} computes with 64-bit integers. Use the target "openvino".'
SATURATING = (
    "On an x86 CPU without VNNI, the int8 weights of {} can overflow a 16-bit sum inside the kernels, which changes "
    'the results. Weights of 7 bits cannot: give the config weights="int7/channel".'
)
UNROUNDED = "The runtime has no 16-bit codes, so the values of {} are clipped to their range, but not rounded."
