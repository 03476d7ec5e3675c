"""The calls into TensorFlow, PyTorch and Arm's tools that convert and quantise models. `formats` chooses them."""
