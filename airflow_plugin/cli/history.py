"""`quantgate history`, which lists the nights."""

import argparse
import csv
import datetime
import sys

from airflow_plugin.cli import terminal
from airflow_plugin.cli.commands import Commands
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.base.wording import as_cell, show
from airflow_plugin.core.documents.history import KeyFigures
from airflow_plugin.core.history.nights import known_history, list_pipelines
from airflow_plugin.core.history.promotions import Ledger
from airflow_plugin.core.history.states import NightState, describe_live, states_of
from airflow_plugin.core.store.store import Store


def register(commands: Commands) -> None:
    parser = commands.add("history", print_history)
    parser.add_argument("--pipeline", metavar="NAME", help="Default: every pipeline.")
    parser.add_argument("--since", metavar="DATE", type=datetime.date.fromisoformat, help="The first night to list.")
    parser.add_argument("--all-runs", action="store_true", help="Every run, not only the last of each night.")
    parser.add_argument("--csv", action="store_true", help="Print CSV.")


def print_history(arguments: argparse.Namespace, store: Store) -> int:
    """List each night's verdict and figures."""
    pipelines = [arguments.pipeline] if arguments.pipeline else list_pipelines(store)
    listed = []
    for pipeline in pipelines:
        nights = known_history(store, pipeline).nights(every_run=arguments.all_runs)
        listed += states_of(
            [night for night in nights if night.date >= str(arguments.since or "")], Ledger(store, pipeline)
        )
    rows = [
        state.to_json() | {"uri": (store.root / path).uri if (path := state.night.artifact) else None}
        for state in listed
    ]
    if arguments.json:
        terminal.print_json({"nights": rows})
    elif arguments.csv:
        _print_csv(rows)
    else:
        _print_tables(listed)
        for pipeline in sorted({item.night.pipeline for item in listed}):
            if live := (ledger := Ledger(store, pipeline)).latest():
                print(f"{pipeline}: {describe_live(ledger, live)}")
    return 0


def _print_tables(listed: list[NightState]) -> None:
    """Print one table for each metric, since pipelines of different tasks cannot share a column."""
    rows_by_metric: dict[str, list[list[str]]] = {}
    latest_metric: dict[str, str] = {}  # A night with no figures stays among its pipeline's others.
    for item in listed:
        if (main := item.night.figures.quality).candidate is not None:
            latest_metric[item.night.pipeline] = main.title
        rows_by_metric.setdefault(latest_metric.get(item.night.pipeline, "metric"), []).append(_table_row(item))
    for metric, rows in (rows_by_metric or {"metric": []}).items():
        terminal.print_table(["pipeline", "date", "verdict", metric, "drop", "size", "p99", "version", "changed"], rows)


def _table_row(item: NightState) -> list[str]:
    night, figures, metric = item.night, item.night.figures, item.night.figures.quality
    return [
        night.pipeline,
        night.date,
        night.outcome,
        show(metric.candidate, metric.unit),
        show(figures.drop, metric.drop_unit),
        show(figures.size_bytes, "bytes"),
        show(figures.p99_ms, "ms"),
        item.label,
        ", ".join(change.what for change in night.changes),
    ]


def _print_csv(rows: list[Json]) -> None:
    columns = ["pipeline", "date", "verdict", "accepted", *KeyFigures().numbers()]
    columns += ["changed", "version", "rolled_back", "reason", "run_id", "uri", "warnings"]
    columns += [*KeyFigures().any_tasks_metric(), "target", "latency_ratio"]
    writer = csv.writer(sys.stdout)
    writer.writerow(columns)
    for values in rows:
        writer.writerow([_spreadsheet_cell(values[column]) for column in columns])


def _spreadsheet_cell(value: object) -> object:
    """Join a list, and defuse text that starts like a formula, which a spreadsheet would run."""
    if isinstance(value, list):
        return " ".join(value)
    return as_cell(value) if isinstance(value, str) else value
