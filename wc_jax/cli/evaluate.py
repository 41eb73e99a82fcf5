"""`wc-jax evaluate`: scores a model on held-out rounds, beside the baselines that give the scores their scale."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from data_pipeline import held_out
from data_pipeline.held_out import Case
from data_pipeline.recordings import Recordings
from data_pipeline.scoring import Instruments, Scorer, Video, ten_second_clips
from wc_jax.cli import sources
from wc_jax.cli.models import open_program, with_steps
from wc_jax.client.conditions import FieldMode
from wc_jax.client.replay import Replay, generate
from wc_jax.client.session import Session
from wc_jax.errors import InputError
from wc_jax.evaluation import intervals, pictures, pretrained, report, scores
from wc_jax.evaluation.bidirectional import generate_windows
from wc_jax.files import read_json, require_new, staged_folder, write_json
from wc_jax.game import BLOCK, Game
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.parallel import hosts
from wc_jax.parallel.mesh import client_mesh
from wc_jax.video import video_writer, write_rows
from wc_jax.weights import bundle, state_bundle
from wc_jax.weights.bundle import Bundle

METRICS = "metrics.json"
_PAPER_FRAMES = 41  # In a window of weights that do not say.


def _heads(model: Bundle, name: str | None) -> state_bundle.StateBundle | None:
    """The shipped ones serve if they fit. Without any, depth and position are not measured."""
    try:
        return state_bundle.load(name or state_bundle.DEFAULT, model)
    except InputError:
        if name:
            raise
        return None


def _require_finite(finite: bool | np.bool_) -> None:
    if not finite:
        raise InputError("--model: gave a block that is not finite, so its scores would mislead; use other weights")


def _generator(
    model: Bundle, heads: str | None, states: str, scene: str, field: FieldMode
) -> Callable[[Case, Replay, int], Video]:
    """Clients for a causal model, and whole windows for a bidirectional one."""
    spec, codec = model.spec, model.autoencoder.on_device()
    if not spec.block_causal and states == "predicted":
        raise InputError(f"--states: no client runs a model from stage {spec.stage}; use recorded states")
    program, weights = open_program(model, heads, states, scene if spec.block_causal else "off", field)
    sessions: dict[int, Session] = {}
    weights = weights if spec.block_causal else jax.device_put(weights)

    def by_clients(case: Case, replay: Replay, seed: int) -> Video:
        if (mesh := client_mesh(len(case.slots), local=True)).size not in sessions:
            sessions[mesh.size] = Session(program, weights, mesh)
        if scene == "recorded":
            replay = dataclasses.replace(replay, inputs=replay.inputs.replace(recorded=case.latents))
        blocks = generate(sessions[mesh.size], codec, replay, seed)
        latents, video, published, _, restarts = zip(*blocks, strict=True)
        _require_finite(not restarts[-1].any())  # A client hides such a block behind its last picture.
        return Video(
            np.concatenate(video, 1),
            np.concatenate(latents, 1),
            np.concatenate(published) if program.predicted else None,
        )

    def by_windows(case: Case, replay: Replay, seed: int) -> Video:
        span = min(model.provenance.get("frames", _PAPER_FRAMES), case.latents.shape[1]) - 1
        latents = generate_windows(spec, field, weights, replay, span, seed)
        _require_finite(np.isfinite(latents).all())
        return _decoded(codec, latents)

    return by_clients if spec.block_causal else by_windows


def _decoded(codec: Autoencoder, latents: np.ndarray) -> Video:
    return Video(np.concatenate([codec.decode(view[None])[0] for view in latents]), latents)


def _baselines(case: Case, codec: Autoencoder) -> dict[str, Video]:
    return {
        "recording": Video(case.recorded, case.latents),
        "autoencoded": _decoded(codec, case.latents),
        "first_frame": Video(_still(case.recorded), _still(case.latents)),
    }


def _still(views: np.ndarray) -> np.ndarray:
    return np.broadcast_to(views[:, :1], views.shape)


def _export(folder: Path, game: Game, place: held_out.Place, views: np.ndarray) -> None:
    folder.mkdir(exist_ok=True)
    for slot, view in zip(place.slots, views, strict=True):
        for index, clip in enumerate(ten_second_clips(game, view)):
            path = folder / f"{place.round}-{place.start}-p{slot:02d}-{index}.mp4"
            with video_writer(path, game.fps, clip.shape[1:3], 10) as append:
                append(clip)


def _summaries(scored: dict[str, list[scores.Scored]], fps: float) -> dict[str, dict[str, Any]]:
    rows = {name: scores.summarise(stretches, fps) for name, stretches in scored.items()}
    features = {
        name: [row for s in some if s.features is not None for row in s.features] for name, some in scored.items()
    }
    for name in features.keys() - {"recording"} if len(features["recording"]) > 1 else ():
        rows[name]["fvd"] = {"value": pictures.frechet(np.stack(features["recording"]), np.stack(features[name]))}
    return rows


def differences(metrics: dict[str, Any], other: dict[str, Any]) -> dict[str, intervals.Interval]:
    """Paired by stretch."""
    return {name: intervals.difference(own, other["by_stretch"][name]) for name, own in metrics["by_stretch"].items()}


def evaluate(
    out: Path,
    model: str = bundle.DEFAULT,
    data: str = bundle.ROUNDS,
    states: str = "recorded",
    scene: str = "on",
    state_model: str | None = None,
    field: FieldMode = "on",
    seconds: float = 10.0,
    stretches: int | None = None,
    seed: int = 0,
    against: Path | None = None,
    lpips: str | None = None,
    fvd: str | None = None,
    detector: str | None = None,
    clips: bool = False,
    few_steps: bool = False,
    steps: int | None = None,
    known: dict | None = None,
) -> None:
    """Cuts each held-out round into stretches of `seconds`, and generates every view of each. Hosts share them.

    `known` keeps the baselines' scores, for further calls with the same data and instruments.
    """
    hosts.connect()
    hosts.on_first(lambda: require_new(out))
    folder, recordings = sources.model(model), Recordings.open(sources.recordings(data))
    found, game, known = bundle.load(folder), recordings.game, {} if known is None else known
    found.require_game(model, game, data)
    if few_steps and not found.spec.block_causal:
        raise InputError(f"--few-steps: {model} is from stage {found.spec.stage}; name one from stage 3")
    if few_steps:
        found = dataclasses.replace(found, spec=dataclasses.replace(found.spec, stage=4))
    found = with_steps(found, steps)
    codec, length = found.autoencoder.on_device(), BLOCK * game.blocks(seconds)
    places = held_out.places(recordings, length, found.spec.generator.views, stretches)
    if not (names := [f"{place}+{length}" for place in places]):
        raise InputError(f"{data}: no held-out match has a view of {seconds} s; lower --seconds")
    other = read_json(against / METRICS, dict) if against else {}
    if against and other.get("stretches") != names:
        raise InputError(f"--against: {against} scored other stretches; use its --data, --seconds and --stretches")
    state_model = state_model or state_bundle.beside(folder)
    generator = _generator(found, state_model, states, scene, field)
    instruments = Instruments(
        _heads(found, state_model),
        pretrained.Perceptual(lpips) if lpips else None,
        pretrained.ClipFeatures(fvd) if fvd else None,
        pretrained.PersonDetector(detector) if detector else None,
    )

    def own_results(draft: Path | None) -> Iterator[tuple[dict[str, scores.Scored], Any, np.ndarray | None]]:
        """Yields the scores, the tracked positions and, for `clips`, the views of each stretch of this host."""
        cases = held_out.cases(recordings, list(hosts.share(places)), length, codec)
        for (index, place), case in zip(hosts.share(list(enumerate(places))), cases, strict=True):
            scorer = Scorer(case, instruments)
            video = generator(case, scorer.replay, seed + index)
            key = place, length, codec.fingerprint
            if key not in known:
                known[key] = {name: scorer.score(baseline) for name, baseline in _baselines(case, codec).items()}
            if draft and not index:
                autoencoded = _decoded(codec, case.latents[:4]).pictures
                rows = {"Recorded": case.recorded[:4], "Autoencoded": autoencoded, "Generated": video.pictures[:4]}
                write_rows(draft / "comparison.mp4", game.fps, rows)
            track = scorer.track(video.published) if video.published is not None and case.played.mesh else None
            yield {"model": scorer.score(video)} | known[key], track, video.pictures if clips else None

    scored, tracked = collections.defaultdict(list), []
    with staged_folder(out) if hosts.is_first() else contextlib.nullcontext() as draft:
        results = hosts.in_order(own_results(draft), len(places))
        progress = tqdm(results, "Evaluating", len(places), unit="stretch", disable=not draft)
        for place, (rows, track, views) in zip(places, progress, strict=True):
            for name, row in rows.items():
                scored[name].append(row)
            if track is not None:
                tracked.append(track)
            if draft and views is not None:
                _export(draft / "clips", game, place, views)
        if not draft:
            return

        summaries = _summaries(scored, game.fps)
        metrics: dict[str, Any] = {
            "model": model,
            "data": data,
            "states": states,
            "scene": scene,
            "field": field,
            "seconds": seconds,
            "seed": seed,
            "few_steps": few_steps,
            "steps": found.spec.denoising_steps,
            "against": against and str(against),
            "detector": detector or "suit colours",
            "lpips_network": lpips,
            "fvd_network": fvd,
            **summaries.pop("model"),
        }
        metrics |= scores.summarise_tracking(tracked, game.fps) if tracked else {}
        metrics |= {"baselines": summaries, "stretches": names, "by_stretch": scores.by_stretch(scored["model"])}
        metrics |= {f"{name}_difference": gap for name, gap in differences(metrics, other).items()} if against else {}
        write_json(draft / METRICS, metrics)
        report.write(draft / "report.html", metrics, draft / "comparison.mp4")
    print(report.as_text(list(zip(*report.table(report.videos_of(metrics)), strict=True))))
    print(f"\n{report.as_text(report.details(metrics))}\nWrote {out / 'report.html'}")
