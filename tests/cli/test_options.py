"""Parsing and validation of the commands' options."""

import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
from support import ROOT, run_command, start_process, wait_for_process

import cpg3d
from cpg3d.__main__ import COMMANDS
from cpg3d.config.schema import EvalConfig


def parse_command(command_line):
    command, *arguments = command_line.split()
    return import_module(f"cpg3d.cli.{command}").parse_arguments(arguments)


def test_options_are_converted_to_the_types_of_their_fields():
    options = parse_command("reconstruct run a.png --out out b.png --format stl --format npy --box 1 2 3 4 --no-match")
    assert options.images == (Path("a.png"), Path("b.png"))
    assert options.format == ("stl", "npy")
    assert options.box == (1, 2, 3, 4)
    assert options.match is False
    assert options.nearest == 5


def test_the_evaluation_protocol_has_no_inputs_or_outputs():
    options = parse_command("evaluate run --data data --views 4 --classes a b --no-baselines --json out.json")
    assert options.eval_config == EvalConfig(views=4, classes=("a", "b"), baselines=False)


def test_retriever_options_set_the_nested_config_and_no_other_field():
    config = parse_command("shard meshes root --out data --front=-x --retriever-size 64 --no-retriever-match")
    assert config.model_fields_set == {"source", "root", "out", "front", "retriever"}
    assert config.retriever.model_dump(exclude_unset=True) == {"image_size": 64, "match": False}


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train --config demo run.dir=ftp://bucket/run", "ftp:// is not supported"),
        ("train --config demo data.path=loop", "loop: Too many levels"),
        ("train --config demo run.dir=~nobody-at-all/x", "no such home directory"),
        ("shard synthetic --out hf://datasets/a/b", "hf:// can only be read"),
        ("shard synthetic --out loop", "loop: Too many levels"),
        ("shard pix3d root --out data --views 2", "unrecognized arguments: --views"),
        ("shard priors data --retriever-size 8", "--retriever-size: Input should be greater than or equal to 32"),
        ("reconstruct run loop/a.png --out out", "IMAGE: loop/a.png: Too many levels"),
        ("reconstruct hf://one-word a.png --out out", "hf://OWNER/NAME"),
        ("reconstruct run a.png --out out --size 0", "--size: Input should be greater than 0"),
        ("reconstruct run a.png --out out --nearest 33", "--nearest: Input should be less than or equal to 32"),
        ("evaluate run", "exactly one of --data and --photos"),
        ("evaluate --data data", "exactly one of RUN and --predictions"),
        ("evaluate --predictions grids --data data --card", "--card does not go with --predictions"),
        ("evaluate run --data data --up z", "--up does not go with --data"),
        ("evaluate run --photos photos", "--photos requires --meshes"),
        ("evaluate run --photos photos --meshes meshes --no-baselines", "--no-baselines does not go with --photos"),
        ("evaluate run --data data --json .", "--json: . is a directory"),
        ("bench --json .", "is a directory"),
    ],
)
def test_an_invalid_option_is_rejected_before_any_file_is_written(command_line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    with pytest.raises(SystemExit) as exception_info:
        run_command(*command_line.split())
    assert message in str(exception_info.value) + capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["loop"]


def test_a_tilde_after_an_equals_sign_expands_to_the_home_directory(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    run_command("reconstruct", trained, ROOT / "docs/chair.png", "--out=~/x")
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.glb")] == ["home/x/chair.glb"]


def test_the_version_option_prints_the_package_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command("--version")
    assert capsys.readouterr().out == f"cpg3d {cpg3d.__version__}\n"


@pytest.mark.parametrize("arguments", [[], *([command] for command in COMMANDS)], ids=str)
def test_help_does_not_import_torch(arguments):
    output = wait_for_process(start_process([sys.executable, "-X", "importtime", "-m", "cpg3d", *arguments, "--help"]))
    assert "usage:" in output
    assert not re.search(r"\| +torch$", output, re.M)
