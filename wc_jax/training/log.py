"""What a run reports: `metrics.jsonl`, TensorBoard events and a progress bar."""

import collections
import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from tensorboardX import SummaryWriter
from tqdm import tqdm

from wc_jax.files import staged
from wc_jax.parallel.devices import peak_flops


class Log:
    def __init__(self, path: Path, board: SummaryWriter, progress: tqdm, flops: float) -> None:
        self._path, self._board, self._progress, self._flops = path, board, progress, flops
        self._pending: dict[str, list[float]] = collections.defaultdict(list)
        self._steps, self._clock = 0, time.perf_counter()

    def add(self, metrics: dict[str, float]) -> None:
        self._progress.update()
        self._steps += 1
        finite = np.isfinite(list(metrics.values())).all()
        for key, value in metrics.items() if finite else ():
            self._pending[key].append(value)
        self._pending["skipped"].append(not finite)

    def write(self, step: int) -> None:
        """The means since the last line."""
        means = {key: float(np.mean(values)) for key, values in self._pending.items()}
        means["step_seconds"] = (time.perf_counter() - self._clock) / self._steps
        if self._flops:
            rate = self._flops / means["step_seconds"] / jax.device_count()
            means["tflops_per_device"] = rate / 1e12
            if peak := peak_flops(jax.local_devices()[0].device_kind):
                means["utilisation"] = rate / peak
        self._progress.set_postfix({key: value for key, value in means.items() if key.endswith(("loss", "device"))})
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, **means}) + "\n")
        for key, mean in means.items():
            self._board.add_scalar(key, mean, step)
        self._pending.clear()
        self._steps, self._clock = 0, time.perf_counter()


@contextlib.contextmanager
def open_log(folder: Path, name: str, start: int, steps: int, flops: float) -> Iterator[Log]:
    """Forgets what was logged after step `start`. `flops` is a step's work, or 0 if that is unknown."""
    path = folder / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    with staged(path) as draft:
        draft.write_text("".join(x for x in lines if x.endswith("\n") and json.loads(x)["step"] <= start))
    with (
        SummaryWriter(str(folder / "tensorboard"), purge_step=start + 1) as board,
        tqdm(desc=name, total=steps, initial=start, unit="step") as progress,
    ):
        yield Log(path, board, progress, flops)
