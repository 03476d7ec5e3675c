"""`quantgate check`, which goes from a model and data to a verdict."""

import argparse
from pathlib import Path

from airflow_plugin.cli import terminal
from airflow_plugin.cli.arguments import (
    add_options,
    add_python_option,
    add_reuse_option,
    add_verbose_option,
    values_from,
)
from airflow_plugin.cli.commands import Commands
from airflow_plugin.core.check_options import OPTIONS, OPTIONS_BY_STAGE
from airflow_plugin.core.checking import check
from airflow_plugin.core.execution.invocation import Invocation
from airflow_plugin.core.store.store import Store

_SHORT_HELP = """\
Quantise a model, and say whether it is still good enough to ship.

  quantgate check --model hf://timm/resnet18.a1_in1k --dataset photos
  quantgate check --model model.keras --dataset test.npz --output small.tflite
  quantgate check --model float.onnx --candidate int8.onnx --dataset dev.csv

  --model MODEL            hf://ORG/NAME, or a Keras, ONNX or TFLite file
  --dataset DATA           Images, a table, texts or arrays to judge on
  --labels PATH            Their labels, if they lie apart: a table or boxes
  --unlabelled DATA        More samples, or the only ones, with no labels
  --classes FILE           Your names of the model's classes, in its order
  --task NAME              Such as classification, detection or embedding
  --candidate MODEL        Judge this quantised file, and make none
  --repair                 Search for a model that stays within the limits
  --max-accuracy-drop X    What it may lose. Default: 1%
  --target WHERE           Judge it on tflite-micro, or on ssh://USER@HOST
  --batch-size N           Samples in each call in production
  --output FILE...         Write the report (.html), and a model that passes

Exit status: 0 pass, 1 no pass, 2 bad input. `--help-all` lists every option."""


class _ShortHelp(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(_SHORT_HELP)
        parser.exit()


def register(commands: Commands) -> None:
    parser = commands.add("check", run_check, has_help=False)
    parser.usage = "%(prog)s --model MODEL --dataset DATA [options]"
    parser.add_argument("-h", "--help", action=_ShortHelp, nargs=0, help="Show the usual options.")
    parser.add_argument("--help-all", action="help", help="Show every option.")
    for stage, fields in OPTIONS_BY_STAGE.items():
        add_options(parser if stage == "check" else parser.add_argument_group(f"as for `{stage}`"), fields)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="PATH",
        nargs="+",
        action="extend",
        default=[],
        help="Also write the verdict as .html, .md, .xml or .json, or a model that passes as .tflite, .onnx or .cc.",
    )
    add_python_option(parser)
    add_reuse_option(parser)
    add_verbose_option(parser)


def run_check(arguments: argparse.Namespace, store: Store) -> int:
    """Go from a model and data to a verdict and its report, in one step."""
    invocation = Invocation(store, terminal.new_reporter(arguments.verbose), reuse=arguments.reuse)
    finished = check(values_from(arguments, OPTIONS), invocation, arguments.output)
    terminal.print_result("gate", finished.verdict, arguments.json, finished.model)
    return 1 if finished.failure_message else 0
