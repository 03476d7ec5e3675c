import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page, program):
    """The arguments of each line in the page's shell blocks that calls the program."""
    lines = (line for code in blocks(page, "sh") for line in code.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")]


def all_operators():
    from airflow_plugin.operators import OPERATORS

    return {operator.__name__: operator for operator in OPERATORS.values()}


def readme_dag():
    """With the demo's model in place of the Hub's."""
    (code,) = blocks(ROOT / "README.md", "python")
    code = re.sub('"hf://.*"', '"model.keras"', code)
    return re.sub(r'"sentences.txt".*\)', '"photos/val", divide_by=255)', code)
