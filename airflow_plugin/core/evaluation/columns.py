"""The dataset's columns that an evaluation slices and groups by."""

from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.tensor_matching import may_be_a_column
from airflow_plugin.core.documents.classification import class_name
from airflow_plugin.core.documents.task_results import CLASS_COLUMN
from airflow_plugin.core.evaluation.lineup import Lineup
from airflow_plugin.core.wording.errors import InputError, quoted

CLASS_NAMES = (CLASS_COLUMN, "label")


class Column(NamedTuple):
    values: list[str]
    """The distinct ones."""
    places: Array
    """Each sample's place among them."""

    def of_rows(self, rows: Array | None) -> "Column":
        return self if rows is None else Column(self.values, self.places[rows])


def read_column(lineup: Lineup, name: str, argument: str) -> Column:
    dataset = lineup.dataset
    description = dataset.source.description if dataset else None
    arrays = [tensor.name for tensor in description.tensors if may_be_a_column(tensor)] if description else []
    if dataset and description and name in description.columns:
        cells = dataset.in_order(dataset.catalog.columns[name])
    elif dataset and name in arrays:
        cells = dataset.in_order(np.concatenate([block.arrays[name] for block in dataset.source.read()]))
    elif name in CLASS_NAMES and lineup.labels is not None:
        labels, places = np.unique(lineup.labels, return_inverse=True)
        return Column([class_name(lineup.class_names, label) or str(label) for label in labels.tolist()], places)
    elif description is None:
        raise InputError(f'{argument} names the column "{name}", but no dataset was given')
    else:
        known = [*description.columns, *arrays]
        has = f"only the columns {quoted(known, 12)}" if known else "no columns"
        raise InputError(
            f'{argument} is "{name}", but the dataset has {has}. '
            "A column is one text or whole number for each sample; in a table, name one of numbers in columns"
        )
    values, places = np.unique(cells, return_inverse=True)
    return Column(list(map(str, values.tolist())), places)


def read_groups(lineup: Lineup, name: str | None) -> Array | None:
    if name is None:
        return None
    column = read_column(lineup, name, "group_by")
    if "" in column.values:
        raise InputError(f'group_by is "{name}", but some samples have nothing in that column')
    return column.places
