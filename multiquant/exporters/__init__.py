"""From a deployed graph to ONNX and TFLite files, and back through their runtimes. Nothing here needs a framework."""
