"""`wc-jax ablate`: trains ablations, their control and their parents, each once, and compares their scores."""

import dataclasses
import runpy
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from data_pipeline.dataset import MANIFEST
from wc_jax.cli import experiment, training
from wc_jax.cli.evaluate import METRICS, differences, evaluate
from wc_jax.cli.prepare import prepare
from wc_jax.errors import InputError
from wc_jax.evaluation import intervals, report
from wc_jax.files import claim, read_json, write_json
from wc_jax.parallel import hosts
from wc_jax.training.config import Scoring, StageConfig
from wc_jax.weights import bundle

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
CONFIGS = EXPERIMENTS / "configs" / "ablations"
_TRAINED_HERE = "ablation:"
"""Starts a config's `init` or `teacher` that names another config, whose model it is."""

_COMPARED = "rendered", "unmatched", "psnr", "lpips", "depth_agreement", "right_paint"


def script(stage: int | str) -> dict[str, Any]:
    """Returns the globals of a stage's script, whose `train` has its steps and its loop."""
    (path,) = EXPERIMENTS.glob("train_state_model.py" if stage == "state" else f"stage{stage}_*.py")
    if str(EXPERIMENTS) not in sys.path:  # As when Python runs the script, which imports the loop beside it.
        sys.path.append(str(EXPERIMENTS))
    return runpy.run_path(str(path))


def read(name: str, preset: str, settings: list[str]) -> StageConfig:
    if not (path := CONFIGS / f"{name}.py").is_file():
        known = ", ".join(sorted(path.stem for path in CONFIGS.glob("*.py")))
        raise InputError(
            f"{name}: is not in {CONFIGS}; " + (f"choose from {known}" if known else "run this in a clone")
        )
    config = experiment.read_config([f"--config={path}:{preset}", *(f"--config.{text}" for text in settings)])
    assert isinstance(config, StageConfig)
    return config


@dataclasses.dataclass
class _Trainer:
    out: Path
    preset: str
    settings: list[str]
    given: dict[str, str]
    recordings: str
    data: str | None

    def model(self, name: str, seed: int | None = None) -> str:
        """A bundle, which is trained if it has to be. Parents have no `seed`: all runs share them."""
        config = read(name, self.preset, self.settings)
        control = config.scoring.control
        if control and dataclasses.replace(read(control, self.preset, self.settings), scoring=config.scoring) == config:
            name = control  # Only the scoring differs.
        if name in self.given:
            return self.given[name]
        folder = self.out / name / ("train" if seed is None else f"seed{seed}")
        if not (folder / "model").exists():
            roles = {role: getattr(config, role, "") for role in ("init", "teacher", "critic")}
            parents: dict = {
                role: self.model(x.removeprefix(_TRAINED_HERE))
                for role, x in roles.items()
                if x.startswith(_TRAINED_HERE)
            }
            if self.data is None and not (self.out / "data" / MANIFEST).exists():
                prepare(self.recordings, self.out / "data")
            print(f"Training {name} ...", flush=True)
            changes = {
                "data": self.data or str(self.out / "data"),
                "seed": config.seed + (seed or 0),
                "scoring": Scoring(),
            }
            config = dataclasses.replace(config, **parents, **changes)  # type: ignore[arg-type]
            training.run(script(config.stage)["train"], config, str(folder))
        return str(folder / "model")


def _pooled(runs: list[dict]) -> dict[str, Any]:
    """The terms of each stretch, summed over the seeds."""
    return {"by_stretch": {key: np.sum([run["by_stretch"][key] for run in runs], 0).tolist() for key in _COMPARED}}


def _compare(runs: dict[str, list[dict]], controls: dict[str, str]) -> dict[str, dict]:
    pooled, rows = {name: _pooled(some) for name, some in runs.items()}, {}
    for name, own in pooled.items():
        paired = name != controls[name] and runs[name][0]["stretches"] == runs[controls[name]][0]["stretches"]
        rows[name] = {key: intervals.ratio(terms) for key, terms in own["by_stretch"].items()} | {
            "control": controls[name],
            "difference": differences(own, pooled[controls[name]]) if paired else None,
            "by_seed": [{key: run[key] and run[key]["value"] for key in _COMPARED} for run in runs[name]],
        }
    return rows


def ablate(
    names: list[str],
    out: Path,
    preset: str = "doom",
    data: str = bundle.ROUNDS,
    training_set: str | None = None,
    seeds: int = 1,
    given: list[str] | None = None,
    settings: list[str] | None = None,
    **scoring: Any,
) -> None:
    models = dict(text.partition("=")[::2] for text in given or [])
    trainer = _Trainer(out, preset, settings or [], models, data, training_set)
    names = [n.removesuffix(".py") for n in names]
    for name, model in models.items():
        if not (read(name, preset, []) and model):
            raise InputError(f"--given: {name} has no model; write {name}=BUNDLE")
    wanted = [read(name, preset, trainer.settings).scoring.control for name in names]
    rows = {name: read(name, preset, trainer.settings).scoring for name in [*filter(None, wanted), *names]}
    job = {"preset": preset, "data": data, "training_set": training_set, "given": models, "settings": trainer.settings}
    experiment.prepare_process()
    hosts.connect()
    if jax.process_count() > 1:
        raise InputError("ablate: runs on one host; train each config with its script, and pass the models as --given")
    runs: dict[str, list[dict]] = {name: [] for name in rows}
    known: dict = {}
    with claim(out, "ablate.json", job | {"scoring": scoring}):
        for seed in range(seeds):
            for name, how in rows.items():
                if not (folder := out / name / f"scores{seed}").exists():
                    model = trainer.model(name, seed)
                    evaluate(
                        folder, model, data, scene=how.scene, field=how.field, seed=1000 * seed, known=known, **scoring
                    )
                runs[name].append(read_json(folder / METRICS, dict))
        compared = _compare(runs, {name: how.control or name for name, how in rows.items()})
        write_json(out / "comparison.json", compared)
    print(f"\n{report.as_text(report.table(compared, _COMPARED))}\n\nMinus the control, paired by stretch:")
    print(report.as_text(report.table({name: row["difference"] for name, row in compared.items()}, _COMPARED)))
