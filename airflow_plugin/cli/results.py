"""The commands that examine a stored result: `show`, `diff` and `reproduce`."""

import argparse

from airflow_plugin.cli import terminal
from airflow_plugin.cli.arguments import add_python_option
from airflow_plugin.cli.commands import Commands
from airflow_plugin.core.base.errors import InputError, quoted
from airflow_plugin.core.base.values import Json
from airflow_plugin.core.base.wording import show
from airflow_plugin.core.documents.history import KeyFigures
from airflow_plugin.core.documents.manifest import Manifest
from airflow_plugin.core.execution.invocation import Invocation, Result
from airflow_plugin.core.history.changes import lineage_differences
from airflow_plugin.core.history.nights import known_history
from airflow_plugin.core.report.text import Row
from airflow_plugin.core.reproducing import reproduce
from airflow_plugin.core.store.artifact import Artifact
from airflow_plugin.core.store.store import Store

_RESULT_HELP = "An artifact's URI, or a verdict as PIPELINE or PIPELINE@DATE."


def register(commands: Commands) -> None:
    commands.add("show", show_result).add_argument("result", help=_RESULT_HELP)
    parser = commands.add("diff", diff_results)
    parser.add_argument("first", help=_RESULT_HELP)
    parser.add_argument("second", help="Another.")
    parser = commands.add("reproduce", reproduce_result)
    parser.add_argument("result", help=_RESULT_HELP)
    parser.add_argument(
        "--allow-code", action="store_true", help="Run the functions and programs that the manifests name."
    )
    add_python_option(parser)


def _find_result(store: Store, name: str) -> Artifact:
    if "/" in name or name.startswith("."):
        return store.open(name)
    pipeline, _, date = name.partition("@")
    history = known_history(store, pipeline)
    nights = history.runs_on(date) if date else history.nights()
    if not nights:
        raise InputError(f'the pipeline "{pipeline}" has no verdict for {date}')
    if not nights[-1].artifact:
        raise InputError(
            f'the pipeline "{pipeline}" has no verdict that stands for {nights[-1].date}. {nights[-1].reason}'
        )
    return store.open_path(nights[-1].artifact)


def show_result(arguments: argparse.Namespace, store: Store) -> int:
    """Show a stored result, and how it was made."""
    artifact = _find_result(store, arguments.result)
    manifest = artifact.manifest
    result = Result(manifest.summary, artifact)
    if arguments.json:
        terminal.print_json(result.to_json() | {"manifest": manifest.to_json()})
    else:
        terminal.print_result(manifest.command, result, as_json=False)
        print()
        terminal.print_rows(_how_it_was_made(manifest))
    return 0


def _how_it_was_made(manifest: Manifest) -> list[Row]:
    settings = [
        f"{name} {value}" for name, value in manifest.spec.items() if value is not None and name not in manifest.inputs
    ]
    return [
        ("made by", f"{manifest.command}, {manifest.created}, on {manifest.host.name}"),
        *((name, origin.uri) for name, origin in manifest.inputs.items()),
        ("settings", ", ".join(settings)),
        ("libraries", ", ".join(f"{name} {version}" for name, version in manifest.libraries.items())),
    ]


def diff_results(arguments: argparse.Namespace, store: Store) -> int:
    """Say what differs between two results, back to the files that they came from."""
    first, second = _find_result(store, arguments.first), _find_result(store, arguments.second)
    identical = first.manifest.digest == second.manifest.digest
    before, after = _verdict_and_figures(first), _verdict_and_figures(second)
    changed = {name: [value, after.get(name)] for name, value in before.items() if value != after.get(name)}
    causes = lineage_differences(first, second)
    if arguments.json:
        terminal.print_json({"identical": identical, "figures": changed, "causes": causes})
        return 0
    rows = [("content", "identical" if identical else "differs")]
    for name, values in changed.items():
        rows.append((name, " → ".join(value if isinstance(value, str) else show(value) for value in values)))
    terminal.print_rows(rows + [("cause", cause) for cause in causes])
    return 0


def _verdict_and_figures(artifact: Artifact) -> Json:
    """Return what a verdict's summary can be compared by. Any other result gives only Nones."""
    summary = artifact.manifest.summary
    figures = KeyFigures(**summary.get("figures", {}))
    return {
        "verdict": summary.get("verdict"),
        **figures.numbers(),
        **(figures.any_tasks_metric() if figures.task_metric else {}),
    }


def reproduce_result(arguments: argparse.Namespace, store: Store) -> int:
    """Rebuild a result from its manifests, and say whether it is identical. The exit status is 1 if it is not."""
    original = _find_result(store, arguments.result)
    outcome = reproduce(original, Invocation(store, terminal.new_reporter()), arguments.allow_code)
    if arguments.json:
        terminal.print_json(outcome)
    else:
        answer = "yes" if outcome.identical else f"no: {quoted(outcome.differs)} differ"
        terminal.print_rows([("identical", answer), *(("cause", cause) for cause in outcome.causes)])
    return 0 if outcome.identical else 1
