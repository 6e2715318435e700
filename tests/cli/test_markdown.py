"""Markdown on a terminal, as a terminal emulator shows it."""

import re

import pytest

from support.terminal import Terminal

# Writes each of its arguments in small pieces, and waits for Enter between them.
PROGRAM = """
import sys, termios
from paceline.cli.markdown import MarkdownPrinter
modes = termios.tcgetattr(0)
modes[3] &= ~termios.ECHO
termios.tcsetattr(0, termios.TCSANOW, modes)
printer = MarkdownPrinter()
for number, text in enumerate(sys.argv[1:]):
    if number:
        input()
    for start in range(0, len(text), 3):
        printer.write(text[start : start + 3])
printer.close()
"""


def printed(tmp_path, text):
    terminal = Terminal([text], tmp_path, program=("-c", PROGRAM))
    assert terminal.wait_for_exit() == 0
    terminal.__exit__()
    return terminal


def test_markup_is_styled_and_lines_wrap_at_words(tmp_path):
    words = [f"word{number}" for number in range(60)]
    terminal = printed(tmp_path, f"A **bold** start.\n\n{' '.join(words)}\n\n- one\n- two\n\nEnd")
    assert terminal.text.split() == ["A", "bold", "start.", *words, "•", "one", "•", "two", "End"]
    assert "".join(cell.data for row in terminal.rows for cell in row if cell.bold).startswith(
        "bold"
    )
    assert terminal.text.count("\n\n") == 3


def test_a_block_taller_than_the_screen_shows_while_it_streams_and_is_printed_once(tmp_path):
    code = [f"    line_{number} = **{number}**" for number in range(100)]
    parts = "Here:\n```python\n" + "\n".join(code[:70]), "\n" + "\n".join(code[70:]) + "\n```\nEnd"
    terminal = Terminal(parts, tmp_path, program=("-c", PROGRAM))
    terminal.wait_until(lambda: terminal.text.endswith(code[69]))
    terminal.type("\r")
    assert terminal.wait_for_exit() == 0
    terminal.__exit__()
    assert terminal.text.split("\n") == ["Here:", "", *code, "", "End"]


def test_no_text_is_dropped_and_none_controls_the_terminal(tmp_path):
    lines = ["List<String> [red]", "<div>", "[1]: http://localhost/a"]
    cell = "x" * 100
    table = f"| a | b |\n|---|---|\n| {cell} | y |"
    terminal = printed(tmp_path, "\n".join(lines) + f"\n\n\x1b]0;title\x07&#27;[2J\n\n{table}")
    assert terminal.text.split("\n")[:3] == lines
    assert terminal.screen.title == ""
    assert terminal.text.count("x") == len(cell)


def test_numbers_arithmetic_paths_and_odd_tables_are_shown_as_written(tmp_path):
    blocks = [
        "42.",
        "2*3*4 + a*b + c*d + x**2 + y**2",
        "5. five\n7. seven\n1984. A year",
        r"__init__ in C:\Users\_me\*.txt, and \( \{1\} \\ \)",
        "| a | b |\n|---|---|\n| x | y | z |",
        "|" + "w|" * 24 + "\n|" + "-|" * 24,
    ]
    assert printed(tmp_path, "\n\n".join(blocks)).text.split("\n\n") == blocks


@pytest.mark.parametrize(("flags", "is_rendered"), [([], True), (["--raw"], False)])
def test_a_real_reply_is_rendered_only_with_the_chat_template(smol, tmp_path, flags, is_rendered):
    prompt = "Write a Python function that adds two numbers.\n" + ("" if is_rendered else "\n```")
    command = ["run", smol("Q8_0"), "-p", prompt, "--temp", 0, "-n", 120, "-lv", 2, *flags]
    terminal = Terminal(command, tmp_path)
    assert terminal.wait_for_exit() == 0
    terminal.__exit__()
    assert re.search(r"^def \w+\(", terminal.text, re.MULTILINE)
    assert ("```" in terminal.text) != is_rendered
