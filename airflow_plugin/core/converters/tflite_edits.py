"""Small changes to a .tflite's bytes, which the tools that read it need."""


def with_plain_constants(tflite: bytes) -> bytes:
    """Drop litert-torch's mark on its weights, which would make the quantiser leave them in float.

    The mark is renamed to a word of the same length, so that every offset in the file stays right.
    """
    return tflite.replace(b"keep_stablehlo_constant", b"drop_stablehlo_constant")


def with_fixed_shapes(tflite: bytes) -> bytes:
    """Fix a dynamic batch at one sample. It would convert to TOSA, but the result would not be valid."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(tflite)
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            tensor.shapeSignature = None  # This leaves `shape`, which is that of one sample.
    builder = flatbuffers.Builder(len(tflite))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
