"""The space-to-depth kernels."""

import pytest
import torch

from cpg3d.models.layers import depth_to_space, space_to_depth


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("factor", [2, 4, 8])
def test_space_to_depth_and_its_gradient_equal_a_permutation(factor, dtype):
    grid = torch.randn(3, 16, 16, 16).to(dtype).requires_grad_()
    n = 16 // factor
    expected = grid.view(3, n, factor, n, factor, n, factor).permute(0, 2, 4, 6, 1, 3, 5).reshape(3, -1, n, n, n)
    actual = space_to_depth(grid, factor)
    assert actual.equal(expected)
    assert depth_to_space(expected, factor).equal(grid)
    grad_output = torch.randn_like(expected)
    (actual_gradient,) = torch.autograd.grad(actual, grid, grad_output)
    (expected_gradient,) = torch.autograd.grad(expected, grid, grad_output)
    assert actual_gradient.equal(expected_gradient)
