"""ONNX, which ONNX Runtime runs and quantises."""
