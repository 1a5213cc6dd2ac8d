"""Fit a shape to the silhouettes of several photos, by gradient descent on a smooth offset to its logits.

The fit runs at 32^3 on the CPU.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cpg3d.geometry.camera import to_camera_matrices
from cpg3d.inference.silhouettes import Silhouettes, dilate_masks
from cpg3d.models.gate import max_pool_grid
from cpg3d.models.layers import upsample_grid

RENDER_SIZE = 40
"""The height and width of a rendered silhouette, with one ray for each pixel."""
SAMPLES_PER_RAY = 32
DEPTH_RADIUS = 0.7
"""Rays are sampled within this distance of the depth of the grid's centre."""
OFFSET_RESOLUTION = 16
"""The resolution of the optimized offset. It is upsampled trilinearly, which keeps it smooth."""
STEP_COUNT = 12
LEARNING_RATE = 0.3
OFFSET_PENALTY = 3e-5
"""The weight of the offset's sum of squares in the loss."""
RENDER_THRESHOLD = 0.35
"""A pixel's opacity is sigmoid(RENDER_SHARPNESS * (the peak occupancy along its ray - RENDER_THRESHOLD))."""
RENDER_SHARPNESS = 8
LOGIT_EPSILON = 0.01


def fit_to_silhouettes(occupancy: Tensor, poses: Tensor, silhouettes: Silhouettes) -> Tensor:
    """Return the (N, N, N) `occupancy`, adjusted so that it projects to `silhouettes` at the (photos, 7) `poses`."""
    if not silhouettes.validity.any():
        return occupancy
    cameras = to_camera_matrices(poses.cpu(), torch)
    offset = optimize_logit_offset(max_pool_grid(occupancy[None])[0].cpu(), cameras, silhouettes)
    offset = upsample_grid(offset[None].to(occupancy), len(occupancy))[0]
    return (occupancy.logit(LOGIT_EPSILON) + offset).sigmoid()


@torch.inference_mode(False)
@torch.enable_grad()
def optimize_logit_offset(occupancy: Tensor, cameras: Tensor, silhouettes: Silhouettes) -> Tensor:
    """Return the offset to the logits of the (32, 32, 32) `occupancy`, given (photos, 3, 4) `cameras`.

    The offset is mirror-symmetric, so each silhouette constrains both halves of the shape.
    """
    targets = torch.cat([dilate_masks(silhouettes.masks), silhouettes.validity], dim=1)
    masks, validity = F.interpolate(targets, RENDER_SIZE, mode="bilinear").flatten(2).unbind(1)
    logits = occupancy.logit(LOGIT_EPSILON)
    ray_points = sample_ray_points(cameras)
    parameters = torch.zeros(1, OFFSET_RESOLUTION, OFFSET_RESOLUTION, OFFSET_RESOLUTION, requires_grad=True)
    optimizer = torch.optim.Adam([parameters], LEARNING_RATE, betas=(0.7, 0.9))

    def compute_offset() -> Tensor:
        symmetric = (parameters + parameters.flip(-1)) / 2
        return upsample_grid(symmetric, len(logits))[0]

    for _ in range(STEP_COUNT):
        errors = render_silhouettes((logits + compute_offset()).sigmoid(), ray_points) - masks
        mask_loss = (validity * errors**2).sum() / (validity * masks).sum().clamp(min=1)
        loss = mask_loss + OFFSET_PENALTY * (parameters**2).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return compute_offset().detach()


def render_silhouettes(occupancy: Tensor, ray_points: Tensor) -> Tensor:
    """Return the differentiable (photos, rays) opacity of `occupancy` at (photos, rays, samples, 3) `ray_points`."""
    volume = occupancy[None, None]
    points = ray_points[None]
    # Only the peak of a ray has a gradient, so the other samples are kept out of the backward pass.
    peak_indices = F.grid_sample(volume.detach(), points, align_corners=False).argmax(dim=-1, keepdim=True)
    peak_points = points.take_along_dim(peak_indices[:, 0, ..., None], dim=3)
    peaks = F.grid_sample(volume, peak_points, align_corners=False).view(ray_points.shape[:2])
    return (RENDER_SHARPNESS * (peaks - RENDER_THRESHOLD)).sigmoid()


def sample_ray_points(cameras: Tensor) -> Tensor:
    """Return (photos, RENDER_SIZE^2, SAMPLES_PER_RAY, 3) points on each pixel's ray, in `grid_sample` coordinates."""
    pixel_centres = (torch.arange(RENDER_SIZE) + 0.5) * 2 / RENDER_SIZE - 1
    homogeneous_pixels = F.pad(torch.cartesian_prod(pixel_centres, pixel_centres).flip(1), (0, 1), value=1)
    inverse_projections = cameras[..., :3].inverse()
    translations = cameras[..., 3:]
    directions = homogeneous_pixels @ inverse_projections.mT
    origins = -(inverse_projections @ translations).mT
    depths = translations[:, 2] + torch.linspace(-DEPTH_RADIUS, DEPTH_RADIUS, SAMPLES_PER_RAY)
    points = origins[:, None] + directions[:, :, None] * depths[:, None, :, None]
    return 2 * points.flip(-1)
