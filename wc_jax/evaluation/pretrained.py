"""Measures that need a pretrained network, from the Hugging Face Hub or a folder.

They need the `torch` extra, and run no code from a weights file.
"""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from wc_jax.errors import InputError
from wc_jax.evaluation.entities import Detections
from wc_jax.evaluation.resnet import IMAGENET_MEAN, IMAGENET_STD

_BATCH = 16


class _Network:
    """The Transformers model `name`, loaded by the auto class `kind`. Errors name the command line's `option`."""

    def __init__(self, option: str, kind: str, name: str) -> None:
        try:
            import torch
            import transformers
        except ImportError:
            raise InputError(
                f'{option}: needs PyTorch and Transformers; run `pip install ".[torch]"` in the clone'
            ) from None
        self.name = name
        self._torch = torch
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._model = (
                getattr(transformers, kind).from_pretrained(name, use_safetensors=True).to(self._device).eval()
            )
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).strip().splitlines()[0][:200]
            raise InputError(f"{option}: {name} cannot be loaded ({cause}); name a Transformers model") from None

    def _batches(self, frames: np.ndarray, size: tuple[int, int] | None = None, batch: int = _BATCH) -> Iterator[Any]:
        """Yields uint8 `frames` in batches [batch, 3, height, width], normalised, and resized if a `size` is given."""
        torch = self._torch
        for start in range(0, len(frames), batch):
            normalised = (frames[start : start + batch] / 255 - IMAGENET_MEAN) / IMAGENET_STD
            x = torch.tensor(normalised, dtype=torch.float32, device=self._device).permute(0, 3, 1, 2)
            yield torch.nn.functional.interpolate(x, size, mode="bilinear") if size else x

    def _run(self, x: Any, **options: Any) -> Any:
        with self._torch.no_grad():
            return self._model(x, **options)


class Perceptual(_Network):
    """The distance between two frames' normalised features in a convolutional network, with every channel alike."""

    def __init__(self, name: str) -> None:
        super().__init__("--perceptual", "AutoModel", name)

    def __call__(self, video: np.ndarray, recorded: np.ndarray) -> np.ndarray:
        """Returns the distance [T] between each pair of uint8 frames [T, height, width, 3]."""
        unit = self._torch.nn.functional.normalize
        distances = []
        for pair in zip(self._batches(video), self._batches(recorded), strict=True):
            ours, theirs = (self._run(x, output_hidden_states=True).hidden_states for x in pair)
            if ours[0].ndim != 4:
                raise InputError(
                    f"--perceptual: {self.name} is not convolutional; name one such as microsoft/resnet-18"
                )
            gaps = [(unit(a) - unit(b)).square().sum(1).mean((1, 2)) for a, b in zip(ours, theirs, strict=True)]
            distances += self._torch.stack(gaps).mean(0).tolist()
        return np.array(distances)


class ClipFeatures(_Network):
    """The features of clips, for a Fréchet distance.

    A video network sees evenly spaced frames together. An image network's features are averaged over such frames.
    """

    def __init__(self, name: str) -> None:
        super().__init__("--fvd", "AutoModel", name)

    def __call__(self, clip: np.ndarray) -> np.ndarray:
        """Returns the feature vector of a uint8 `clip` [T, height, width, 3]."""
        frames = getattr(self._model.config, "num_frames", None)
        side = getattr(self._model.config, "image_size", None)
        chosen = clip[np.linspace(0, len(clip) - 1, frames or _BATCH).round().astype(int)]
        x = next(self._batches(chosen, (side, side) if side else None, len(chosen)))
        hidden = self._run(x[None] if frames else x).last_hidden_state
        return hidden.mean((0, 2, 3) if hidden.ndim == 4 else (0, 1)).cpu().numpy()


class PersonDetector(_Network):
    """A DETR-like detector with a class called person or player."""

    def __init__(self, name: str) -> None:
        super().__init__("--detector", "AutoModelForObjectDetection", name)
        labels = self._model.config.id2label
        self._classes = [int(index) for index, label in labels.items() if label.lower() in ("person", "player")]
        if not self._classes:
            raise InputError(f"--detector: {name} has no class called person or player; name one that has")

    def __call__(self, video: np.ndarray) -> Detections:
        """Returns the detections in each frame of uint8 `video` [T, height, width, 3], whatever their confidence."""
        found = []
        size = np.array(video.shape[2:0:-1])
        for x in self._batches(video, batch=4):
            out = self._run(x)
            # DETR's last class is "nothing". Its successors score each class by itself.
            has_nothing = out.logits.shape[-1] > len(self._model.config.id2label)
            scores = (out.logits.softmax(-1) if has_nothing else out.logits.sigmoid())[..., self._classes].amax(-1)
            centre, extent = np.split(out.pred_boxes.cpu().numpy() * np.tile(size, 2), 2, -1)
            found += list(np.dstack([centre - extent / 2, centre + extent / 2, scores.cpu().numpy()]))
        return found


class Loftr:
    """The paper's matcher for inliers and rotation, from Kornia, with the weights in a file such as loftr_outdoor.ckpt.

    The file is read by PyTorch's weights-only loader, which runs no code from it.
    """

    def __init__(self, path: str) -> None:
        try:
            import kornia
            import torch
        except ImportError:
            raise InputError('--matcher: needs PyTorch and Kornia; run `pip install ".[torch]"` in the clone') from None
        self._torch = torch
        self._model = kornia.feature.LoFTR(pretrained=None).eval()
        try:
            self._model.load_state_dict(torch.load(path, "cpu", weights_only=True)["state_dict"])
        except (pickle.UnpicklingError, EOFError, KeyError, RuntimeError, TypeError):
            raise InputError(f"--matcher: {path} does not hold plain LoFTR weights; name loftr_outdoor.ckpt") from None

    def __call__(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the confident matches between two grey uint8 frames, as a `Matcher` does."""
        frames = (self._torch.tensor(frame[None, None] / np.float32(255)) for frame in (first, second))
        with self._torch.no_grad():
            found = self._model(dict(zip(("image0", "image1"), frames, strict=True)))
        ours, theirs = (found[key][found["confidence"] > 0.5].numpy() + 0.5 for key in ("keypoints0", "keypoints1"))
        return ours, theirs
