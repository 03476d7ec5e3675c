"""The dataset's columns that an evaluation slices and groups by."""

from typing import NamedTuple

import numpy as np

from airflow_plugin.core.data.blocks import Array
from airflow_plugin.core.data.column_cells import column_names, read_cells, refuse_empty_groups
from airflow_plugin.core.documents.classification import class_name
from airflow_plugin.core.documents.task_results import CLASS_COLUMN
from airflow_plugin.core.evaluation.lineup import Lineup
from airflow_plugin.core.wording.errors import InputError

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
    is_own_column = dataset is not None and name in column_names(dataset.source)
    if not is_own_column and name in CLASS_NAMES and lineup.labels is not None:
        labels, places = np.unique(lineup.labels, return_inverse=True)
        return Column([class_name(lineup.class_names, label) or str(label) for label in labels.tolist()], places)
    if dataset is None:
        raise InputError(f'{argument} names the column "{name}", but no dataset was given')
    cells = dataset.in_order(read_cells(dataset.source, dataset.catalog, name, argument))
    values, places = np.unique(cells, return_inverse=True)
    return Column(list(map(str, values.tolist())), places)


def read_groups(lineup: Lineup, name: str | None) -> Array | None:
    if name is None:
        return None
    column = read_column(lineup, name, "group_by")
    refuse_empty_groups(name, column.values)
    return column.places
