"""TensorFlow's messages for tensors, training examples and signatures, with the numbers of its .proto files."""

from airflow_plugin.core.data.protobuf.builder import Messages

TENSORFLOW_MESSAGES = Messages(
    "tensorflow",
    {
        "Dim": "size 1 int64",
        "TensorShapeProto": "dim 2 Dim[], unknown_rank 3 bool",
        "TensorProto": "dtype 1 int32, tensor_shape 2 TensorShapeProto, tensor_content 4 bytes, "
        "float_val 5 float[], double_val 6 double[], int_val 7 int32[], string_val 8 bytes[], "
        "scomplex_val 9 float[], int64_val 10 int64[], bool_val 11 bool[], dcomplex_val 12 double[], "
        "half_val 13 int32[], uint32_val 16 uint32[], uint64_val 17 uint64[]",
        "BytesList": "value 1 bytes[]",
        "FloatList": "value 1 float[]",
        "Int64List": "value 1 int64[]",
        "Feature": "bytes_list 1 BytesList, float_list 2 FloatList, int64_list 3 Int64List",
        "Features": "feature 1 Feature{}",
        "Example": "features 1 Features",
        "TensorInfo": "name 1 string, dtype 2 int32, tensor_shape 3 TensorShapeProto",
        "SignatureDef": "inputs 1 TensorInfo{}, outputs 2 TensorInfo{}, method_name 3 string, defaults 4 TensorProto{}",
    },
)
