"""The page templates. Everything put into them is escaped, so users' text stays text."""

import base64
import hashlib
from importlib.resources import files

import jinja2

from airflow_plugin.core.base.wording import show, show_range

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    extensions=["jinja2.ext.do"],
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["show"] = show
_templates.globals["show_range"] = show_range


def render(template: str, **values: object) -> str:
    return _templates.get_template(f"{template}.html").render(values)


LABELLING_SCRIPT = files(__package__).joinpath("templates", "labelling.js").read_text(encoding="utf-8")
LABELLING_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:; "
    f"script-src 'sha256-{base64.b64encode(hashlib.sha256(LABELLING_SCRIPT.encode()).digest()).decode()}'"
)
"""The page for labelling is the only one with a script, and can run no other than this."""
