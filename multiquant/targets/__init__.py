"""The ONNX and TFLite exporters, and the check of each file on its runtime. Nothing here needs a framework."""
