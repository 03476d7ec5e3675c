"""The operators that TFLite Micro has, with the method of its resolver that registers each."""

from collections.abc import Iterable

from airflow_plugin.core.base.errors import InputError, quoted

_BUILT_IN = """
Abs Add AddN ArgMax ArgMin AssignVariable AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs BroadcastTo CallOnce
Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize Div DynamicUpdateSlice Elu
EmbeddingLookup Equal Exp ExpandDims Fill Floor FloorDiv FloorMod FullyConnected Gather GatherNd Greater GreaterEqual
HardSwish If L2Normalization L2Pool2D LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr Logistic
MaxPool2D Maximum Mean Minimum MirrorPad Mul Neg NotEqual Pack Pad PadV2 Prelu Quantize ReadVariable ReduceAll ReduceMax
ReduceMin Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor ReverseV2 Round Rsqrt SelectV2 Shape Sin Slice Softmax
SpaceToBatchNd SpaceToDepth Split SplitV Sqrt Square SquaredDifference Squeeze StridedSlice Sub Sum Svdf Tanh Transpose
TransposeConv UnidirectionalSequenceLSTM Unpack VarHandle While ZerosLike
"""
_OF_SIGNALS = """
Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction FilterBankSquareRoot Framer Irfft
OverlapAdd PCAN Rfft Stacker Window
"""
_METHODS = {
    **{name.upper(): name for name in _BUILT_IN.split()},
    **{f"Signal{name}": name for name in _OF_SIGNALS.split()},
    "CIRCULARBUFFER": "CircularBuffer",
    "TFLiteDetectionPostProcess": "DetectionPostprocess",
    "TFLMDECODE": "Decode",
}
"""By the operator's name in a model, without its underscores."""


def registering_method(operator: str) -> str:
    return f"Add{_METHODS[operator.replace('_', '')]}"


def refuse_lacking(operators: Iterable[str]) -> None:
    """The interpreter itself would name only the first."""
    if lacking := [name for name in operators if name.replace("_", "") not in _METHODS]:
        raise InputError(f"the model has the operators {quoted(lacking, 30)}, which TFLite Micro lacks")
