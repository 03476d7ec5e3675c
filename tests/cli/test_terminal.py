"""Tables in the terminal."""

import os
import sys

from airflow_plugin.cli import terminal


def test_users_text_is_neither_markup_nor_a_control_code(capsys):
    terminal.print_rows([("[red]label", "[bold]:smile:[/bold] \x1b[2J")])
    terminal.print_table(["name", "more"], [["[/oops] :smile:", "\x1b[2J"]])
    assert capsys.readouterr().out.splitlines() == [
        r"[red]label  [bold]:smile:[/bold] \x1b[2J",
        "name             more",
        r"[/oops] :smile:  \x1b[2J",
    ]


def test_a_narrow_terminal_wraps_sentences_and_keeps_paths_whole(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("shutil.get_terminal_size", lambda: os.terminal_size((60, 20)))
    path = "/store/" + "long-name/" * 12
    terminal.print_rows([("reason", "word " * 20), ("uri", path)])
    assert capsys.readouterr().out.splitlines() == [
        "reason  " + "word " * 9 + "word",
        "        " + "word " * 9 + "word",
        f"uri     {path}",
    ]
