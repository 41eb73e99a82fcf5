"""The verdict on a distillation: the student beside its parent at the same steps, and beside the teacher's many."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from wc_jax.evaluation.report import as_text
from wc_jax.system.files import atomic_write
from wc_jax.system.video import captioned
from wc_jax.training.feeding.batches import Metrics
from wc_jax.training.runs.run import Run
from wc_jax.training.runs.samples import Generate, Viewer

_TITLES = {
    "val_frechet": "Fréchet distance",
    "val_paired": "Paired distance",
    "val_f1": "F1",
    "val_drift": "Drift",
    "val_psnr": "PSNR",
}

# A student may differ from its parent by this much, and count as its equal.
_DISTANCE_FACTOR = 1.05
_F1_DROP = 0.03
_DRIFT_LEVELS = 2.0


class Contender(NamedTuple):
    """A model in the verdict, with the denoising steps that it takes and its scores."""

    generate: Generate
    steps: int
    scores: Metrics


def conclusion(student: Metrics, parent: Metrics) -> str:
    """Returns a sentence that says whether the student is worse than its parent, better or neither.

    PSNR has no say, because a blurred picture has more of it than a sharp one that is equally right.
    """
    has_failed = {
        "val_frechet": not student["val_frechet"] <= _DISTANCE_FACTOR * parent["val_frechet"],
        "val_paired": not student["val_paired"] <= _DISTANCE_FACTOR * parent["val_paired"],
        "val_f1": student.get("val_f1", 0) < parent.get("val_f1", 0) - _F1_DROP,
        "val_drift": student["val_drift"] > parent["val_drift"] + _DRIFT_LEVELS,
    }
    if failed := [_TITLES[key] for key, is_worse in has_failed.items() if is_worse]:
        return f"The student is WORSE than its parent. See: {', '.join(failed)}."
    if _DISTANCE_FACTOR * student["val_frechet"] < parent["val_frechet"]:
        return "The student is better than its parent."
    return "The student is neither better nor worse than its parent."


def _shown(video: np.ndarray) -> np.ndarray:
    """Returns a video's middle frame and its last, each with a black line on its right."""
    return np.pad(video[[len(video) // 2, -1]], [(0, 0), (0, 0), (0, 2), (0, 0)])


def pronounce(run: Run, viewer: Viewer, *, teacher: Contender, parent: Contender, student: Contender) -> None:
    """Prints the verdict, and writes it into the run's folder with frames of each model."""
    keys = [key for key in _TITLES if key in student.scores]
    table = [["", *(_TITLES[key] for key in keys)]]
    videos = {"Recorded, and autoencoded": viewer.first_few()}
    for role, model in {"Teacher": teacher, "Parent": parent, "Student": student}.items():
        name = f"{role}, in {model.steps} step(s)"
        table.append([name, *(f"{model.scores[key]:.3f}" if key in model.scores else "-" for key in keys)])
        videos[name] = viewer.first_few(model.generate)
    if not run.folder_to_write:
        return
    text = f"{as_text(table)}\n{conclusion(student.scores, parent.scores)}\n"
    frames = {name: [frame for video in some for frame in _shown(video)] for name, some in videos.items()}
    with atomic_write(run.folder_to_write / "verdict.png") as draft:
        Image.fromarray(captioned(frames)).save(draft, "PNG")
    with atomic_write(run.folder_to_write / "verdict.txt") as draft:
        draft.write_text(text, "utf-8")
    print(f"{text}See for yourself in {run.folder_to_write / 'verdict.png'}.")
