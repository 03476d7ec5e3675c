import numpy as np
import pytest
import tensorflow as tf

from airflow_plugin.core.data.protobuf.messages import TENSORFLOW_MESSAGES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "dtype",
    [
        "float16",
        "float32",
        "float64",
        "int8",
        "uint8",
        "int16",
        "int32",
        "int64",
        "uint32",
        "uint64",
        "bool",
        "complex64",
    ],
)
def test_both_encodings_of_a_tensor_agree_with_tensorflows(dtype):
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    from airflow_plugin.core.data.protobuf import tensor_proto

    array = (np.arange(6).reshape(2, 3) - 2).astype(dtype)
    for typed in (False, True):
        encoded = tensor_proto.encode_tensor(
            array, TENSORFLOW_MESSAGES.TensorProto(), as_list=typed
        ).SerializeToString()
        np.testing.assert_array_equal(tf.io.parse_tensor(encoded, dtype), array)
        assert bool(TensorProto.FromString(encoded).tensor_content) != typed
    repeated = tf.make_tensor_proto(array[0, 0], shape=[2, 3]).SerializeToString()
    np.testing.assert_array_equal(
        tensor_proto.decode_tensor(TENSORFLOW_MESSAGES.TensorProto.FromString(repeated)), np.full((2, 3), array[0, 0])
    )
