"""Commands that look into the store and the history."""

import argparse
import csv
import datetime
import sys

from airflow_plugin.cli import terminal
from airflow_plugin.cli.commands import Commands
from airflow_plugin.cli.stages import show_result
from airflow_plugin.core.artifacts.artifact import Artifact
from airflow_plugin.core.artifacts.store import Store
from airflow_plugin.core.execution.runner import Result
from airflow_plugin.core.history import lineage
from airflow_plugin.core.history.nights import Figures, History, Night, pipelines
from airflow_plugin.core.history.promotions import Ledger, Promotion
from airflow_plugin.core.wording.errors import InputError, quoted
from airflow_plugin.core.wording.numbers import Unit, show

_RESULT = "An artifact's URI, or a verdict as PIPELINE or PIPELINE@DATE."


def register(commands: Commands) -> None:
    parser = commands.add("history", list_nights)
    parser.add_argument("--pipeline", metavar="NAME", help="Default: every pipeline.")
    parser.add_argument("--since", metavar="DATE", type=datetime.date.fromisoformat, help="The first night to list.")
    parser.add_argument("--all-runs", action="store_true", help="Every run, not only the last of each night.")
    parser.add_argument("--csv", action="store_true", help="Print CSV.")
    commands.add("show", show_artifact).add_argument("result", help=_RESULT)
    parser = commands.add("diff", diff)
    parser.add_argument("first", help=_RESULT)
    parser.add_argument("second", help="Another.")
    parser = commands.add("reproduce", reproduce)
    parser.add_argument("result", help=_RESULT)
    parser.add_argument(
        "--allow-code", action="store_true", help="Run the functions and programs that the manifests name."
    )
    parser = commands.add("rollback", roll_back)
    parser.add_argument("--pipeline", metavar="NAME", required=True, help="Whose model to roll back.")
    parser.add_argument("--to-version", metavar="N", type=int, help="Default: the model before the current one.")


def _history(store: Store, pipeline: str) -> History:
    if pipeline not in (known := pipelines(store)):
        raise InputError(f'the store {store.root} has no pipeline "{pipeline}"; it has {quoted(known)}')
    return History(store, pipeline)


def _find(store: Store, text: str) -> Artifact:
    if "/" in text or text.startswith("."):
        return store.open(text)
    pipeline, _, date = text.partition("@")
    history = _history(store, pipeline)
    if not (nights := history.on(date) if date else history.nights()):
        raise InputError(f'the pipeline "{pipeline}" has no verdict for {date}')
    return store.open((store.root / nights[-1].artifact).uri)


def list_nights(arguments: argparse.Namespace, store: Store) -> int:
    """List each night's verdict and figures."""
    nights = [
        night
        for pipeline in ([arguments.pipeline] if arguments.pipeline else pipelines(store))
        for night in _history(store, pipeline).nights(every_run=arguments.all_runs)
        if night.date >= str(arguments.since or "")
    ]
    versions: dict[object, int] = {}
    standing: dict[str, Promotion] = {}
    for pipeline in sorted({night.pipeline for night in nights}):
        for entry in Ledger(store, pipeline).entries():
            standing[pipeline] = entry
            if entry.restores is None:
                versions[entry.verdict] = versions[pipeline, entry.date, entry.model_digest] = entry.version

    def flat(night: Night) -> dict[str, object]:
        repeated = night.accepted and versions.get((night.pipeline, night.date, night.provenance.candidate))
        version = versions.get(night.artifact) or repeated or None
        return {
            **night.model_dump(include={"pipeline", "date", "verdict", "accepted", "reason", "run_id"}),
            **night.figures.model_dump(),
            "changed": [change.what for change in night.changes],
            "version": version,
            "rolled_back": bool(version) and night.provenance.candidate in standing[night.pipeline].withdrawn,
            "uri": (store.root / night.artifact).uri,
        }

    rows = list(map(flat, nights))
    if arguments.json:
        terminal.print_json({"nights": rows})
    elif arguments.csv:
        columns = [
            "pipeline",
            "date",
            "verdict",
            "accepted",
            *Figures.model_fields,
            "changed",
            "version",
            "rolled_back",
            "reason",
            "run_id",
            "uri",
        ]
        csv.writer(sys.stdout).writerows([columns, *([_cell(row[column]) for column in columns] for row in rows)])
    else:
        shown: dict[str, tuple[str, Unit]] = {
            "top-1": ("candidate_top1", "share"),
            "drop": ("drop", "points"),
            "size": ("size_bytes", "bytes"),
            "p99": ("p99_ms", "ms"),
        }
        lines = [
            [
                *(night.pipeline, night.date, night.verdict),
                *(show(getattr(night.figures, figure), unit) for figure, unit in shown.values()),
                f"{row['version'] or ''}{', rolled back' if row['rolled_back'] else ''}",
                ", ".join(change.what for change in night.changes),
            ]
            for night, row in zip(nights, rows, strict=True)
        ]
        terminal.print_table(["pipeline", "date", "verdict", *shown, "version", "changed"], lines)
        for pipeline, entry in standing.items():
            if entry.restores is not None:
                print(f"{pipeline}: version {entry.version} stands, and restores version {entry.restores}")
    return 0


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, list):
        return " ".join(value)
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def show_artifact(arguments: argparse.Namespace, store: Store) -> int:
    """Show a stored result, and how it was made."""
    artifact = _find(store, arguments.result)
    manifest = artifact.manifest
    result = Result(artifact, False, manifest.summary)
    if arguments.json:
        terminal.print_json(result.to_json() | {"manifest": manifest.to_json()})
        return 0
    show_result(manifest.command, result, False)
    print()
    settings = {
        name: value for name, value in manifest.spec.items() if value is not None and name not in manifest.inputs
    }
    terminal.print_rows(
        [
            (
                "made by",
                f"{manifest.command}, {manifest.created}, on {manifest.host.name}",
            ),
            *((name, item.uri) for name, item in manifest.inputs.items()),
            ("settings", ", ".join(f"{name} {value}" for name, value in settings.items())),
            ("libraries", ", ".join(f"{name} {version}" for name, version in manifest.libraries.items())),
        ]
    )
    return 0


def diff(arguments: argparse.Namespace, store: Store) -> int:
    """Say what differs between two results, back to the files that they came from."""
    first, second = _find(store, arguments.first), _find(store, arguments.second)
    causes = lineage.differences(first, second)
    before, after = (
        {"verdict": s.get("verdict"), **s.get("figures", {})} for s in (first.manifest.summary, second.manifest.summary)
    )
    figures = {name: [value, after.get(name)] for name, value in before.items() if value != after.get(name)}
    identical = first.manifest.digest == second.manifest.digest
    if arguments.json:
        terminal.print_json({"identical": identical, "figures": figures, "causes": causes})
    else:
        texts = {
            name: [value if isinstance(value, str) else show(value) for value in pair] for name, pair in figures.items()
        }
        rows = [
            ("content", "identical" if identical else "differs"),
            *((name, " → ".join(pair)) for name, pair in texts.items()),
        ]
        terminal.print_rows([*rows, *(("cause", line) for line in causes)])
    return 0


def reproduce(arguments: argparse.Namespace, store: Store) -> int:
    """Rebuild a result from its manifests, and say whether it is identical. The exit status is 1 if it is not."""
    found = lineage.reproduce(store, _find(store, arguments.result), terminal.reporter(), arguments.allow_code)
    if arguments.json:
        terminal.print_json(found)
    else:
        rows = [("identical", "yes" if found["identical"] else f"no: {quoted(found['differs'])} differ")]
        terminal.print_rows([*rows, *(("cause", line) for line in found["causes"])])
    return 0 if found["identical"] else 1


def roll_back(arguments: argparse.Namespace, store: Store) -> int:
    """Publish an earlier promoted model again, as the newest version."""
    ledger = Ledger(store, arguments.pipeline)
    entry = ledger.roll_back(arguments.to_version)
    found = {
        "version": entry.version,
        "restores": entry.restores,
        "location": (ledger.repository / str(entry.version)).uri,
    }
    show_result("rollback", Result(None, False, found), arguments.json)
    return 0
