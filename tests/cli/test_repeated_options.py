"""Options that occur more than once on a command line."""

import pytest

from cpg3d.cli import bank, evaluate, reconstruct, shard


@pytest.mark.parametrize(
    ("command", "arguments", "flag"),
    [
        (reconstruct, "run a.png --out out --box 1 2 3 4 b.png --box 5 6 7 8", "--box"),
        (evaluate, "run --data first --data=second", "--data"),
        (shard, "synthetic --out first --out second", "--out"),
        (bank, "list run --json --json out.json", "--json"),
    ],
)
def test_repeated_single_valued_option_is_rejected(command, arguments, flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.parse_arguments(arguments.split())
    assert f"{flag}: may be given only once" in capsys.readouterr().err


def test_repeated_list_option_keeps_all_values():
    options = evaluate.parse_arguments(["run", "--data", "data", "--classes", "a", "b", "--classes", "c"])
    assert options.classes == ("a", "b", "c")
