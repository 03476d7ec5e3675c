"""PyTorch, which ships as ONNX or TFLite."""
