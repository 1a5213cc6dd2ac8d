import math

import pytest
import torch

from cpg3d.preparation.optimization import run_optimizer


@pytest.mark.parametrize(
    ("warmup_slope", "expected_rates"),
    [(2, [0.8, 1.6, 1.2, 0.8, 0.4]), (math.inf, [2.0, 1.6, 1.2, 0.8, 0.4])],
)
def test_learning_rate_warms_up_and_decays_linearly(warmup_slope, expected_rates):
    # The gradient is 1, so each SGD update equals the step's learning rate.
    parameter = torch.zeros((), requires_grad=True)
    values = []

    def compute_loss(step):
        values.append(parameter.item())
        return parameter.sum()

    run_optimizer(torch.optim.SGD([parameter], lr=2), compute_loss, step_count=5, warmup_slope=warmup_slope)
    updates = -torch.tensor([*values, parameter.item()]).diff()
    torch.testing.assert_close(updates, torch.tensor(expected_rates))
