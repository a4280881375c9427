"""Reading a float ONNX file as a graph, without any framework."""
