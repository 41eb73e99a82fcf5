"""Trains ablations, their controls and the models that they start from, each once, and compares their scores."""

import dataclasses
import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from wc_jax import formats
from wc_jax.api.loading import load
from wc_jax.api.model import WorldModel
from wc_jax.errors import InputError
from wc_jax.evaluation import intervals, report
from wc_jax.evaluation.evaluate import METRICS, differences, evaluate, round_hashes, segments_of, weights_hash
from wc_jax.parallel import launchers
from wc_jax.system.files import Record, lock_workdir, read_json, write_json
from wc_jax.training import config_files
from wc_jax.training.config import Scoring, StageConfig
from wc_jax.training.inheritance import Request
from wc_jax.training.jobs import start
from wc_jax.training.runs import checkpoints

_TRAINED_HERE = "ablation:"
"""The prefix of an `init`, `teacher` or `critic` that names another ablation's config, and stands for its model.

With `@STEP` after the name, it stands for the model at one of that run's `keep_steps`.
"""

_COMPARED = "f1", "f1_by_chance", "rendered", "unmatched", "psnr", "perceptual", "depth_agreement", "right_paint"


def read(configs: Path, name: str, preset: str, settings: Sequence[str] = ()) -> Request:
    """Returns the ablation `name` in the folder `configs`, overridden by `settings` of the form KEY=VALUE."""
    path = configs / f"{name}.py"
    if not path.is_file():
        known = ", ".join(sorted(path.stem for path in configs.glob("*.py")))
        remedy = f"choose from {known}" if known else "run this in a clone"
        raise InputError(f"{name}: is not in {configs}; {remedy}")
    return config_files.read_request([f"--config={path}:{preset}", *(f"--config.{text}" for text in settings)])


def _pooled(runs: list[dict]) -> Record:
    """Returns the terms of each metric by segment, summed over the seeds."""
    terms = {key: np.sum([run["by_stretch"][key] for run in runs], 0).tolist() for key in _COMPARED}
    return {"by_stretch": terms, "matches": runs[0]["matches"]}


def _compare(runs: dict[str, list[dict]], controls: dict[str, str]) -> dict[str, dict]:
    """Returns each ablation's pooled scores, their paired difference from its control, and its scores by seed."""
    pooled = {name: _pooled(some) for name, some in runs.items()}
    rows = {}
    for name, own in pooled.items():
        paired = name != controls[name] and runs[name][0]["stretches"] == runs[controls[name]][0]["stretches"]
        rows[name] = {
            key: intervals.ByMatch(own["matches"]).ratio(terms) for key, terms in own["by_stretch"].items()
        } | {
            "control": controls[name],
            "difference": differences(own, pooled[controls[name]]) if paired else None,
            "by_seed": [{key: run[key] and run[key]["value"] for key in _COMPARED} for run in runs[name]],
        }
    return rows


def _has_learnt(row: Record) -> bool:
    """Returns whether a row's F1 is at least twice that of chance. Where players cannot be found, it counts as so."""
    return not (row["f1"] and row["f1_by_chance"]) or row["f1"]["value"] > 2 * row["f1_by_chance"]["value"]


@dataclasses.dataclass(frozen=True)
class Study:
    """A folder of ablations that share their data and their parents. Most fields are options of `wc-jax ablate`."""

    out: Path
    _: dataclasses.KW_ONLY
    preset: str
    data: str  # The recordings on which models are scored, and trained if there is no `training_set`.
    training_set: str | None
    given: dict[str, str]  # Trained models, by the name of their config.
    settings: list[str]
    configs: Path  # The folder of the ablations' config files.
    train: Callable[[int], start.Train]  # Returns the training loop of a stage.
    prepare: start.Prepare
    _checked: set[Path] = dataclasses.field(default_factory=set, init=False)  # The folders that are up to date.

    def _request(self, name: str) -> Request:
        return read(self.configs, name, self.preset, self.settings)

    def _read(self, name: str) -> StageConfig:
        config = self._request(name).config
        assert isinstance(config, StageConfig)
        return config

    def _model(self, name: str, seed: int | None = None) -> str:
        """Returns the bundle of the config `name`, and trains it first if it does not exist.

        One that was trained with other settings, data or parents is refused, with the difference.

        A model that others start from has no `seed`, because all runs share it.
        """
        config = self._read(name)
        control = config.scoring.control
        only_scored = control and config == dataclasses.replace(
            self._read(control), scoring=config.scoring, recipe=config.recipe
        )
        if only_scored and name not in self.given:
            name = control
        if name in self.given:
            return self.given[name]
        folder = self.out / name / ("train" if seed is None else f"seed{seed}")
        if folder not in self._checked:
            changes: Record = {"seed": config.seed + (seed or 0), "scoring": Scoring()}
            for role in ("init", "teacher", "critic"):
                if (parent := getattr(config, role, "")).startswith(_TRAINED_HERE):
                    changes[role] = self._parent(*parent.removeprefix(_TRAINED_HERE).split("@"))
            if self.training_set is None and not self._checked:
                self.prepare(self.data, self.out / "data")
            print(f"{'Checking' if (folder / 'model').exists() else 'Training'} {name} ...", flush=True)
            config = dataclasses.replace(config, data=self.training_set or str(self.out / "data"), **changes)
            start.run(
                self.train(config.stage), self._request(name)._replace(config=config), str(folder), prepare=self.prepare
            )
            self._checked.add(folder)
        return str(folder / "model")

    def _parent(self, name: str, step: str = "") -> str:
        """Returns the bundle of the config `name`, as it was after `step` steps if its run has kept those."""
        model = self._model(name)
        run = Path(model).parent
        if name in self.given or not step or int(step) not in checkpoints.finished_steps(str(run)):
            return model
        if not (earlier := run / f"model_{step}").exists():
            checkpoints.to_bundle(str(run), earlier, step=int(step), live=False)
        return str(earlier)

    def _rows(self, names: Sequence[str]) -> dict[str, Scoring]:
        """Returns how to score each of `names` and each of their controls, with the controls first."""
        if not names:
            raise InputError(f"ablate: no ablation is named; name some of the files in {self.configs}")
        for name, model in self.given.items():
            if not (self._read(name) and model):
                raise InputError(f"--given: {name} has no model; write {name}=BUNDLE")
        names = [name.removesuffix(".py") for name in names]
        controls = filter(None, (self._read(name).scoring.control for name in names))
        return {name: self._read(name).scoring for name in [*controls, *names]}

    def _still_holds(self, metrics: Record, model: WorldModel, how: Scoring, scoring: Record) -> bool:
        """Returns whether `metrics` are of this model, these modes, and the held-out rounds as they are now."""
        recordings = model.open_recordings(self.data)
        segments = segments_of(model, recordings, seconds=scoring["seconds"], stretches=scoring.get("stretches"))
        rounds = round_hashes(recordings, {str(segment.round) for segment in segments.values()})
        now = {"weights": weights_hash(model.for_game(recordings.game)), "rounds": rounds, "stretches": list(segments)}
        return (now | {"scene": how.scene, "field": how.field}).items() <= metrics.items()

    def run(self, names: Sequence[str], *, seeds: int, state_model: str | None, scoring: Record) -> None:
        """Trains and scores what is still missing, and prints the comparison. `scoring` goes to `evaluate`."""
        rows = self._rows(names)
        launchers.connect()
        if jax.process_count() > 1:
            raise InputError(
                "ablate: runs on one host; train each config with its script, and pass the models as --given"
            )
        job = {key: getattr(self, key) for key in ("preset", "data", "training_set", "given", "settings")}
        job = formats.numbered(job | {"scoring": scoring | {"state_model": state_model}})
        runs: dict[str, list[dict]] = {name: [] for name in rows}
        score: Callable = functools.partial(evaluate, data=self.data, baseline_cache={}, **scoring)
        with lock_workdir(self.out, "ablate.json", job, read=functools.partial(formats.read_record, kind="ablation")):
            for seed in range(seeds):
                for name, how in rows.items():
                    folder = self.out / name / f"scores{seed}"
                    model = load(self._model(name, seed), state_model=state_model, autoencoder=None)
                    if folder.exists() and not self._still_holds(
                        read_json(folder / METRICS, dict), model, how, scoring
                    ):
                        print(f"The model, the data or the scoring of {name} has changed, so it is scored again.")
                        shutil.rmtree(folder)
                    if not folder.exists():
                        score(folder, model, scene=how.scene, field=how.field, seed=1000 * seed)
                    runs[name].append(read_json(folder / METRICS, dict))
            compared = _compare(runs, {name: how.control or name for name, how in rows.items()})
            write_json(self.out / "comparison.json", compared)
        print(f"\n{report.as_text(report.table(compared, _COMPARED))}\n")
        unlearnt = [name for name, row in compared.items() if name == row["control"] and not _has_learnt(row)]
        for name in unlearnt:
            print(f"{name} has not learnt to draw players, so no row is compared with it. Train it for longer.")
        changes = {name: row["difference"] for name, row in compared.items() if row["control"] not in unlearnt}
        if any(changes.values()):
            print(f"Minus the control, paired by segment:\n{report.as_text(report.table(changes, _COMPARED))}")
