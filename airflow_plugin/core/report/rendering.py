"""The page templates. Everything put into them is escaped, so users' text stays text."""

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
