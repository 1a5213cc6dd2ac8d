"""Control characters in names do not reach the terminal."""

import shutil

import pytest
from support import run_command

from cpg3d.retrieval.retriever import read_retriever, save_retriever
from cpg3d.runtime.console import Table, console


@pytest.mark.parametrize(
    ("text", "expected"),
    [("\x1b[2J", r"\x1b[2J"), ("a\rb", r"a\rb"), ("\x9b1m", r"\x9b1m"), ("\u202ea", r"\u202ea"), ("é椅子", "é椅子")],
)
def test_messages_and_tables_escape_only_control_characters(text, expected, capsys):
    console.print(f"{text}\nsecond line")
    assert capsys.readouterr().out == f"{expected}\nsecond line\n"
    Table([text], [[text]]).print_rows()
    assert capsys.readouterr().out.count(expected) == 2


def test_bank_list_prints_one_escaped_line_for_each_shape(trained, tmp_path, capsys):
    bundle = shutil.copytree(trained / "model", tmp_path / "bundle")
    path = bundle / "retriever.safetensors"
    settings, weights, bank = read_retriever(path)
    bank.items[0].id = "a\x1b[31m\nb"
    save_retriever(path, settings, weights, bank)
    run_command("bank", "list", bundle)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(bank.items)
    assert lines[0].endswith(r"/a\x1b[31m\nb")


def test_an_image_failure_escapes_the_file_name(trained, tmp_path, capsys):
    image = tmp_path / "\x1b[2J.png"
    image.write_text("invalid")
    with pytest.raises(SystemExit):
        run_command("reconstruct", trained, image, "--out", tmp_path / "out")
    assert r"\x1b[2J.png: not an image" in capsys.readouterr().err


def test_a_fatal_error_escapes_the_file_name(tmp_path):
    with pytest.raises(SystemExit) as exit_info:
        run_command("bank", "list", tmp_path / "\x1b[2J")
    assert r"\x1b[2J" in exit_info.value.code
