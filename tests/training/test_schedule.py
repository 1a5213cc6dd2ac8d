"""The cosine schedule, and the warning about a run that is too short."""

import math

import pytest
from support import train_in_process

from cpg3d.config.loading import load_config
from cpg3d.training.schedule import compute_learning_rate


def test_the_cosine_rate_depends_only_on_the_epoch_and_ends_at_zero():
    config = load_config("res32", ["optim.schedule=cosine", "optim.lr=2e-3", "train.epochs=7"])
    for epoch in (6.99, 0, 7, 3.5, 0.125):
        expected = 2e-3 * (1 + math.cos(math.pi * epoch / 7)) / 2
        assert compute_learning_rate(config, 1, epoch, epoch + 0.01) == expected


@pytest.mark.parametrize(("learning_rate", "expects_warning"), [(1e-5, True), (0.2, False)])
def test_a_run_that_is_too_short_for_its_rate_warns(learning_rate, expects_warning, data, tmp_path, capsys):
    train_in_process(data, tmp_path, "train.max_steps=1", f"optim.lr={learning_rate}")
    assert ("far too short" in capsys.readouterr().out) == expects_warning
