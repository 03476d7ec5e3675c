"""The kinds of model file. Each has a folder with its format, its runtime and its quantiser."""
