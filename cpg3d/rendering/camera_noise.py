"""Random degradations that make a rendered image resemble a photo."""

import io

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

MAX_STUDIO_SEVERITY = 0.35
"""The severity of the degradations is uniform from 0 to this for a studio photo, and to 1 for a room."""


def apply_camera_noise(image: Image.Image, is_room: bool, rng: Generator) -> Image.Image:
    """Apply blur, uneven illumination, exposure, white balance, gamma, noise and JPEG to a square RGB image."""
    severity = rng.random()
    if not is_room:
        severity *= MAX_STUDIO_SEVERITY
    if rng.random() < severity:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.1)))

    illumination_std = 0.25 * severity if is_room else 0.0
    coarse_log_illumination = rng.normal(0, illumination_std, (4, 4)).astype(np.float32)
    log_illumination = np.asarray(Image.fromarray(coarse_log_illumination).resize(image.size))
    log_exposure = min(0.15, rng.normal(-0.15 if is_room else 0.0, 0.3))
    log_white_balance = rng.normal([0.04, 0, -0.06], 0.07)
    channel_gains = np.exp(severity * (log_exposure + log_white_balance)).astype(np.float32)
    gamma = float(np.exp(rng.normal(0, 0.3 * severity)))
    noise_std = rng.uniform(0, 6 * severity)

    # Gamma is a lookup table. The channels are the first axis, so that NumPy loops over whole rows.
    levels = 255 * np.linspace(0, 1, 256, dtype=np.float32) ** gamma
    channels = levels.take(np.asarray(image).transpose(2, 0, 1)) * channel_gains[:, None, None]
    channels *= np.exp(log_illumination)
    channels += noise_std * rng.standard_normal(image.size, np.float32)
    bands = [Image.fromarray(channel) for channel in channels.clip(0, 255).astype(np.uint8)]

    jpeg_quality = int(97 - 55 * severity * rng.random())
    buffer = io.BytesIO()
    Image.merge("RGB", bands).save(buffer, "JPEG", quality=jpeg_quality)
    return Image.open(buffer, formats=["JPEG"])
