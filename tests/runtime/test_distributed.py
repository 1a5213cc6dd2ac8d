"""Output from ranks above 0."""

from cpg3d.runtime.console import console
from cpg3d.runtime.distributed import emit_rank_warning
from cpg3d.runtime.logging import emit_warning, print_warnings


def test_a_quiet_rank_prints_only_its_own_warnings(monkeypatch, capsys):
    monkeypatch.setattr(console, "quiet", True)
    with print_warnings():
        emit_rank_warning("from this rank")
        emit_warning("from every rank")
    assert capsys.readouterr().out == "warning: from this rank\n"
