"""Running a graph on a backend: fake quantization in training, and the integer program in eval mode."""
