"""The .gguf file of a language model, and llama.cpp, which is a tool with an environment of its own."""
