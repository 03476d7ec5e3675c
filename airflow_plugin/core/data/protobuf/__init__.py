"""TensorFlow's protobuf messages, without importing TensorFlow."""
