"""The similarity of a video to its recording: PSNR and SSIM by frame, and distances between features.

Pixel values run from 0 to `top`.
"""

import cv2
import numpy as np
from scipy import linalg


def frame_error(video: np.ndarray, recorded: np.ndarray, top: float = 255) -> np.ndarray:
    """Returns the mean squared error of each frame [..., height, width, channels], on a scale of 0 to 1."""
    return np.square((video.astype(np.float32) - recorded) / top).mean((-3, -2, -1))


def psnr(errors: np.ndarray) -> np.ndarray:
    """Returns the PSNR of clips with frame `errors` [..., T]. As in the paper, they are pooled before the logarithm."""
    return -10 * np.log10(np.maximum(errors.mean(-1), 1e-12))


def ssim(video: np.ndarray, recorded: np.ndarray, top: float = 255) -> np.ndarray:
    """Returns the SSIM [T] of each frame [T, height, width, 3]. As in torchmetrics, the border is not cropped."""

    def smooth(x: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(x, (11, 11), 1.5, borderType=cv2.BORDER_REFLECT_101)

    def of_frame(x: np.ndarray, y: np.ndarray) -> float:
        mean_x = smooth(x)
        mean_y = smooth(y)
        spread = np.maximum(smooth(x * x) - mean_x**2, 0) + np.maximum(smooth(y * y) - mean_y**2, 0)
        luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
        return np.mean(luminance * (2 * (smooth(x * y) - mean_x * mean_y) + 0.03**2) / (spread + 0.03**2))

    return np.array([of_frame(x / np.float32(top), y / np.float32(top)) for x, y in zip(video, recorded, strict=True)])


def frechet(real: np.ndarray, fake: np.ndarray) -> float:
    """Returns the Fréchet distance between Gaussians fitted to two sets of features [n, width]."""
    a, b = ((x - x.mean(0)) / np.sqrt(len(x) - 1) for x in (real.astype(float), fake.astype(float)))
    gap = real.mean(0, float) - fake.mean(0, float)
    # The trace of the root of the covariances' product is the nuclear norm of this, even if they are singular.
    root = linalg.svdvals(np.inner(linalg.qr(a, mode="economic")[1], linalg.qr(b, mode="economic")[1])).sum()
    return max(float(gap @ gap + np.square(a).sum() + np.square(b).sum() - 2 * root), 0.0)


def paired_distance(features: np.ndarray, others: np.ndarray) -> float:
    """Returns the mean squared distance between the normalised features [n, width] of the same places."""
    first, second = (x / (np.linalg.norm(x, axis=-1, keepdims=True) + 1e-6) for x in (features, others))
    return float(np.square(first - second).sum(-1).mean())
