"""Weights of 4 or 8 bits with a scale for each block, which ONNX Runtime multiplies without unpacking them first."""

import logging
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer
from onnxruntime.quantization.onnx_model import ONNXModel

from airflow_plugin.core.backends.onnx.edits import oldest_ir_version
from airflow_plugin.core.backends.onnx.reading import is_too_large_for_one_file, read_model_with_weights

_BLOCK_WEIGHTS = 32
_IR_VERSION_OF_4_BITS = 10
_MULTIPLIES_IN_INT8 = 4
"""At any other level, a CPU unpacks all 8-bit weights again for each token that it writes."""


def quantize_in_blocks(source: Path, destination: Path, bits: int) -> None:
    model = read_model_with_weights(source)
    is_large, ir_version = is_too_large_for_one_file(model), model.ir_version
    ONNXModel(model).replace_gemm_with_matmul()  # The quantiser takes no Gemm.
    logging.getLogger("onnxruntime.quantization.matmul_nbits_quantizer").setLevel(logging.ERROR)
    operators = ("MatMul", "Gather") if bits == 4 else ("MatMul",)
    tables = {
        tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 2 and tensor.data_type == tensor.FLOAT
    }
    others = [node.name for node in model.graph.node if node.op_type == "Gather" and node.input[0] not in tables]
    config = DefaultWeightOnlyQuantConfig(
        _BLOCK_WEIGHTS, accuracy_level=_MULTIPLIES_IN_INT8, op_types_to_quantize=operators, bits=bits
    )
    quantizer = MatMulNBitsQuantizer(model, algo_config=config, nodes_to_exclude=others)
    quantizer.process()
    model = quantizer.model.model
    model.ir_version = max(_IR_VERSION_OF_4_BITS, oldest_ir_version(model, ir_version))
    if bits == 4:
        onnx.save_model(model, destination, save_as_external_data=is_large, location="model.onnx.data")
    else:  # It packs a table of embeddings only into 4 bits.
        quantization.quantize_dynamic(
            model,
            destination,
            op_types_to_quantize=["Gather"],
            weight_type=quantization.QuantType.QUInt8,
            use_external_data_format=is_large,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
