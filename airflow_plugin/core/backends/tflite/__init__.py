"""TFLite, which LiteRT runs and TensorFlow's converter quantises."""
