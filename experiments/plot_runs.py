"""Draws the logs of some runs in one picture, with a panel for each validation score, loss and gradient norm.

python experiments/plot_runs.py runs/healthy runs/broken --out runs/curves.png
"""

import math

from matplotlib.figure import Figure

from wc_jax.cli import process
from wc_jax.cli.options import Local
from wc_jax.errors import InputError
from wc_jax.system.files import atomic_write
from wc_jax.training.runs.log import read_rows

_COLUMNS = 3


def main(*runs: Local, out: Local) -> None:
    """Draws the logs in the folders `runs` as one figure, into the PNG file `out`."""
    if not runs:
        raise InputError("RUNS: none is named; name the --workdir of a run")
    if out.exists():
        raise InputError(f"--out: {out} already exists; remove it, or name a new file")
    logs = {run: read_rows(run) for run in runs}
    for run, rows in logs.items():
        if not rows:
            raise InputError(f"{run}: has logged nothing; name the --workdir of a run")
    logged = dict.fromkeys(key for rows in logs.values() for row in rows for key in row)
    keys = [key for key in logged if key.startswith("val_") or key.endswith(("loss", "grad_norm"))]
    height = math.ceil(len(keys) / _COLUMNS)
    figure = Figure((3.4 * _COLUMNS, 2.6 * height), layout="constrained")
    for place, key in enumerate(keys, 1):
        axes = figure.add_subplot(height, _COLUMNS, place, title=key, xlabel="step")
        for run, rows in logs.items():
            having = [row for row in rows if key in row]
            axes.plot([row["step"] for row in having], [row[key] for row in having], ".-", label=run.name)
        axes.set_yscale("linear" if key in ("val_psnr", "val_f1") else "log")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    with atomic_write(out) as draft:
        figure.savefig(draft, format="png", dpi=90)
    print(f"Wrote {out}")


if __name__ == "__main__":
    process.run_script(main, __doc__)
