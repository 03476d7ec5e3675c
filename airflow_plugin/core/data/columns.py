"""Reading one of a dataset's columns: a text or a whole number for each sample, to slice, group or split by."""

from collections.abc import Collection

import numpy as np

from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.data.blocks import Array, Block
from airflow_plugin.core.data.source import Source
from airflow_plugin.core.data.tensor_matching import may_be_a_column


def column_names(source: Source) -> list[str]:
    description = source.description
    return [*description.columns, *(tensor.name for tensor in description.tensors if may_be_a_column(tensor))]


def read_cells(source: Source, catalog: Block, name: str, argument: str) -> Array:
    if name in source.description.columns:
        return catalog.columns[name]
    if name in (known := column_names(source)):
        return np.concatenate([block.arrays[name] for block in source.read()])
    has = f"only the columns {quoted(known, 12)}" if known else "no columns"
    raise InputError(
        f'{argument} is "{name}", but the dataset has {has}. '
        "A column is one text or whole number for each sample; in a table, name one of numbers in columns"
    )


def refuse_empty_groups(name: str, values: Collection[str]) -> None:
    if "" in values:
        raise InputError(f'group_by is "{name}", but some samples have nothing in that column')
