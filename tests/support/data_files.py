"""Writing and reading dataset files."""

import io

import numpy as np

from airflow_plugin.core.data.blocks import Block, join_blocks
from airflow_plugin.core.data.opening import Hints, recognise
from airflow_plugin.core.data.sources.tensor_records import write_tensor_records


def records(**columns):
    file = io.BytesIO()
    meta = write_tensor_records(file, [Block(columns, np.arange(len(next(iter(columns.values())))))])
    return file.getvalue(), meta


def read(path):
    return join_blocks(list(recognise(path, Hints(None)).read())).arrays


def write(path, content):
    path.write_bytes(content)
    return path


def same(actual, columns):
    return {n: (a.dtype, a.shape, a.tobytes()) for n, a in actual.items()} == {
        n: (a.dtype, a.shape, a.tobytes()) for n, a in columns.items()
    }
