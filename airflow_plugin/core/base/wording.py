"""Numbers and options as people read them."""

import json
import re
import shlex
from collections.abc import Collection
from decimal import Decimal
from typing import Literal, TypeVar, cast

Unit = Literal["number", "count", "share", "points", "ratio", "bytes", "dB", "ms", "samples/s", "KiB"]
"""A share of 0.01 reads "1.00%". The difference between two shares is in points, and 0.01 reads "1 point"."""
_SUFFIXES = {"number": "", "count": "", "ratio": "×"}
_OPTION = re.compile(r"""`--([a-z][a-z0-9-]*)(?:[ =]([\w@%+=:,./-]+|'[^']*'(?:"'"'[^']*')*))?`""")
_QUOTATION_OR_WORD = re.compile(r'`[^`]*`|"[^"]*"|[\w/~-]+(?:\.[\w/-]+)*')
_Content = TypeVar("_Content")
_BEFORE_A_FORMULA = r"(?='*(?:\s*[=+\-@]|[\t\r]))"


def as_cell(text: str) -> str:
    """Keep a spreadsheet from taking the text for a formula. `from_cell` gives the text back."""
    return re.sub(f"^{_BEFORE_A_FORMULA}", "'", text)


def from_cell(cell: str) -> str:
    return re.sub(f"^'{_BEFORE_A_FORMULA}", "", cell)


def show(value: float | None, unit: Unit = "number") -> str:
    """Write the value with its unit, rounded as suits that unit. A missing value is a dash."""
    if value is None:
        return "–"
    if unit == "share":
        return f"{value:.2%}" if value == 0 or abs(value) >= 1e-4 else f"{100 * value:.2g}%"
    if unit == "bytes":
        return _show_bytes(value)
    digits = _digits(value, unit).replace("-", "−")
    return digits + (" point" if unit == "points" and digits in ("1", "−1") else _SUFFIXES.get(unit, f" {unit}"))


def show_range(lower: float, upper: float, unit: Unit) -> str:
    """Write an interval, and name points only once."""
    return f"{show(lower, unit).partition(' point')[0]} to {show(upper, unit)}"


def _digits(value: float, unit: Unit) -> str:
    # Adding 0 turns the -0.0 that rounding can give into 0.0.
    if unit == "points":
        points = round(100.0 * value, 2) + 0
        is_whole = points.is_integer() and (points != 0 or abs(value) < 1e-11)  # "0 points" would deny a small loss.
        return f"{points:.{0 if is_whole else 2}f}"
    if unit == "count" or abs(value) >= 999.5:
        return f"{value:,.0f}" if abs(value) < 1e12 else f"{value:.3g}"
    if unit == "dB":
        return f"{round(value, 1) + 0:.1f}"
    return f"{value:.5g}" if unit == "number" else f"{Decimal(f'{value:.3g}'):f}"


def _show_bytes(size: float) -> str:
    for scale, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= scale:
            return f"{size / scale:.4g} {name}"
    return f"{size:.4g} B"


def option(name: str, value: str | float) -> str:
    """Write an option as the shell takes it, as in `--mode int16`. `spelt_for_python` rewrites it for a DAG."""
    # The command line could take a value that starts with a dash for another option.
    separator = "=" if str(value).startswith("-") else " "
    return f"`{flag_of(name)}{separator}{shlex.quote(str(value))}`"


def switch(name: str) -> str:
    """Write an option that is only on or off."""
    return f"`{flag_of(name)}`"


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def spelt_for_python(content: _Content) -> _Content:
    """Rewrite `--mode int16` as `mode="int16"`, in a text or in all texts of some JSON."""

    def as_keyword(match: re.Match[str]) -> str:
        name, value = match[1].replace("-", "_"), match[2] and shlex.split(match[2])[0]
        is_a_number = value and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", value)
        return f"`{name}={value if is_a_number else json.dumps(value, ensure_ascii=False) if value else True}`"

    if isinstance(content, dict):
        return cast(_Content, {name: spelt_for_python(item) for name, item in content.items()})
    if isinstance(content, list):
        return cast(_Content, list(map(spelt_for_python, content)))
    return cast(_Content, _OPTION.sub(as_keyword, content)) if isinstance(content, str) else content


def spelt_for_the_shell(message: str, options: Collection[str]) -> str:
    """Rewrite a bare `label_offset` as `--label-offset`. Quotations and paths stay, and so do plain words."""
    return _QUOTATION_OR_WORD.sub(
        lambda word: flag_of(word[0]) if "_" in word[0] and word[0] in options else word[0], message
    )
