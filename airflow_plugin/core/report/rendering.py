"""The page templates. Everything put into them is escaped, so users' text stays text."""

import base64
import hashlib
from importlib.resources import files

import jinja2

from airflow_plugin.core.base.wording import show, show_range

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
"""What a page may load and run, which is nothing."""
_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    extensions=["jinja2.ext.do"],
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["show"] = show
_templates.globals |= {"show_range": show_range, "policy": POLICY}


def render_part(template: str, macro: str, *arguments: object) -> str:
    return str(getattr(_templates.get_template(f"{template}.html").module, macro)(*arguments))


def style_sheet(name: str) -> str:
    return _templates.get_template(f"{name}.css").render()


def script_and_its_source(name: str) -> tuple[str, str]:
    """Return a page's script, and the source by which a Content-Security-Policy allows only that."""
    script = files(__package__).joinpath("templates", f"{name}.js").read_text(encoding="utf-8")
    return script, f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def render(template: str, **values: object) -> str:
    return _templates.get_template(f"{template}.html").render(values)
