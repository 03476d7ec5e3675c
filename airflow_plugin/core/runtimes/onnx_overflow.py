"""Finding out whether ONNX Runtime's INT8 kernels overflow on this processor.

On x86 without VNNI, they add two products of an unsigned activation and a signed weight in 16 bits.
"""

from functools import cache

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

LARGEST_SAFE_WEIGHT = 64
"""Two products of such a weight with 255 still fit into 16 bits."""


@cache
def signed_weights_overflow() -> bool:
    """Have the runtime multiply the largest activations by the largest weights, and check its sums."""
    activations, weights = np.full((16, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["activations", "weights"], ["sums"])],
        "largest_products",
        [helper.make_tensor_value_info("activations", TensorProto.UINT8, activations.shape)],
        [helper.make_tensor_value_info("sums", TensorProto.INT32, activations.shape)],
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 13)])
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (sums,) = session.run(None, {"activations": activations})
    return not np.array_equal(sums, activations.astype(np.int32) @ weights)
