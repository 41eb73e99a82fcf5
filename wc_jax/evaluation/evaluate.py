"""Scores a model on held-out rounds, beside the baselines that give the scores their scale."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from wc_jax.api.model import SceneMode, States, WorldModel
from wc_jax.client.replay import Replay
from wc_jax.data.recordings import Recordings
from wc_jax.errors import InputError
from wc_jax.evaluation import combat, held_out, intervals, matching, pictures, pretrained, report, scores
from wc_jax.evaluation.bidirectional import generate_windows
from wc_jax.evaluation.held_out import EvalExample
from wc_jax.evaluation.scoring import MetricModels, Scorer, Video, ten_second_clips
from wc_jax.game import Game
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.conditions import FieldMode
from wc_jax.parallel import hosts
from wc_jax.parallel.mesh import client_mesh
from wc_jax.system.files import Record, atomic_folder, read_json, write_json
from wc_jax.system.video import video_writer, write_rows
from wc_jax.weights import tensors

METRICS = "metrics.json"
_PAPER_FRAMES = 41  # Latent frames in a window, if the bundle does not record its own.
_SHOWN = 4  # Views in the comparison video.

VideoMaker = Callable[[EvalExample, Replay, int], Video]
"""Generates every view of an example, given its inputs and a seed."""


class _Result(NamedTuple):
    """The measurements of one segment."""

    rows: dict[str, scores.SegmentMeasures]  # Of the model and of each baseline.
    track: scores.TrackingMeasures | None
    views: np.ndarray | None  # The generated video, if it is to be written as clips.


def _require_finite(finite: bool | np.bool_) -> None:
    if not finite:
        raise InputError("--model: gave a block that is not finite, so its scores would mislead; use other weights")


def _decoded(autoencoder: Autoencoder, latents: np.ndarray) -> Video:
    return Video(np.concatenate([autoencoder.decode(view[None])[0] for view in latents]), latents)


def _by_clients(model: WorldModel, *, states: States, scene: SceneMode, field: FieldMode) -> VideoMaker:
    """Returns a video maker that runs a client for each view, for a block-causal model."""
    model = model.for_game(dataclasses.replace(model.game, combat=None))  # Players die when they did in the recording.
    model.client(states=states, scene=scene, field=field)  # Any error comes before the work.

    def generate(example: EvalExample, replay: Replay, seed: int) -> Video:
        if scene == "recorded":
            replay = dataclasses.replace(replay, inputs=replay.inputs.replace(recorded=example.latents))
        steps = list(model.replay(replay, seed=seed, states=states, scene=scene, field=field, local=True).play_back())
        _require_finite(not steps[-1].restarts.any())  # A client hides such a block behind its last frame.
        published = jax.tree.map(lambda *parts: np.concatenate(parts), *(step.states for step in steps))
        return Video(
            np.concatenate([step.frames for step in steps], 1),
            np.concatenate([step.latents for step in steps], 1),
            published if states == "predicted" else None,
        )

    return generate


def _by_windows(model: WorldModel, *, states: States, field: FieldMode) -> VideoMaker:
    """Returns a video maker that denoises whole windows, for a bidirectional model, which no client can run."""
    if states == "predicted":
        raise InputError(f"--states: no client runs a model from stage {model.spec.stage}; use recorded states")
    mesh = client_mesh(1, chips=model.chips, local=True)
    weights = model.on_mesh(model.generator_weights, mesh)

    def generate(example: EvalExample, replay: Replay, seed: int) -> Video:
        span = min(model.bundle.provenance.get("frames", _PAPER_FRAMES), example.latents.shape[1]) - 1
        latents = generate_windows(model.spec, weights, replay, mesh=mesh, field=field, span=span, seed=seed)
        _require_finite(np.isfinite(latents).all())
        return _decoded(model.autoencoder, latents)

    return generate


def video_maker(
    model: WorldModel, *, states: States = "recorded", scene: SceneMode = "on", field: FieldMode = "on"
) -> VideoMaker:
    """Returns the function with which `model` generates held-out examples."""
    if model.spec.block_causal:
        return _by_clients(model, states=states, scene=scene, field=field)
    return _by_windows(model, states=states, field=field)


def _baselines(example: EvalExample, autoencoder: Autoencoder) -> dict[str, Video]:
    """Returns the recording, its autoencoded copy, and its first frame held still."""

    def still(views: np.ndarray) -> np.ndarray:
        return np.broadcast_to(views[:, :1], views.shape)

    return {
        "recording": Video(example.recorded, example.latents),
        "autoencoded": _decoded(autoencoder, example.latents),
        "first_frame": Video(still(example.recorded), still(example.latents)),
    }


def _write_clips(folder: Path, game: Game, segment: held_out.SegmentId, views: np.ndarray) -> None:
    folder.mkdir(exist_ok=True)
    for slot, view in zip(segment.slots, views, strict=True):
        for index, clip in enumerate(ten_second_clips(game, view)):
            path = folder / f"{segment.round}-{segment.start}-p{slot:02d}-{index}.mp4"
            with video_writer(path, game.fps, clip.shape[1:3], quality=10) as append:
                append(clip)


def _write_comparison(path: Path, model: WorldModel, example: EvalExample, video: Video) -> None:
    autoencoded = _decoded(model.autoencoder, example.latents[:_SHOWN]).pictures
    rows = {"Recorded": example.recorded[:_SHOWN], "Autoencoded": autoencoded, "Generated": video.pictures[:_SHOWN]}
    write_rows(path, model.game.fps, rows)


def _summaries(
    scored: dict[str, list[scores.SegmentMeasures]], by_match: intervals.ByMatch, fps: float
) -> dict[str, Record]:
    """Returns the scores of the model and of each baseline, with the FVD if there are features of several clips."""
    rows = {name: scores.summarise(segments, by_match, fps) for name, segments in scored.items()}
    features = {
        name: [row for s in some if s.features is not None for row in s.features] for name, some in scored.items()
    }
    real = features.pop("recording")
    if len(real) > 1:
        for name, fake in features.items():
            rows[name]["fvd"] = {"value": pictures.frechet(np.stack(real), np.stack(fake))}
    return rows


def differences(metrics: Record, other: Record) -> dict[str, intervals.Interval]:
    """Returns each score of `metrics` minus that of `other`, paired by segment."""
    difference = intervals.ByMatch(metrics["matches"]).difference
    ours, theirs = metrics["by_stretch"], other["by_stretch"]
    return {name: difference(ours[name], theirs[name]) for name in ours if name in theirs}


def _by_match(segments: Iterable[held_out.SegmentId]) -> intervals.ByMatch:
    return intervals.ByMatch([segment.round.match for segment in segments])


def weights_hash(model: WorldModel) -> str:
    """Returns a hash of all that `model` generates with: its settings, its weights, and those of its other networks."""
    state_model = model.state_model if model.has_state_model else None
    weights = (
        model.bundle.params,
        model.bundle.autoencoder.params,
        state_model and (state_model.params, state_model.floors),
    )
    return tensors.digest(
        weights, settings=(model.spec, model.eight_bits, model.tracking, state_model and state_model.spec)
    )


def round_hashes(recordings: Recordings, names: Iterable[str]) -> dict[str, str]:
    """Returns a hash of the files of each round that is named."""
    return {name: recordings.content_hash(recordings.find(name).id) for name in names}


def segments_of(
    model: WorldModel, recordings: Recordings, *, seconds: float, stretches: int | None
) -> dict[str, held_out.SegmentId]:
    """Returns the segments that `evaluate` scores, by their names in its metrics."""
    clock = model.clock
    length = clock.block * clock.blocks(seconds)
    found = held_out.segment_ids(recordings, length, clock, views=model.spec.generator.views, limit=stretches)
    return {f"{segment}+{length}": segment for segment in found}


def evaluate(
    out: Path,
    model: WorldModel,
    *,
    data: str,
    seconds: float,
    states: States = "recorded",
    scene: SceneMode = "on",
    field: FieldMode = "on",
    stretches: int | None = None,
    seed: int = 0,
    against: Path | None = None,
    perceptual: str | None = None,
    fvd: str | None = None,
    detector: str | None = None,
    matcher: str | None = None,
    clips: bool = False,
    baseline_cache: dict | None = None,
) -> None:
    """Cuts each held-out round into segments of `seconds`, generates every view of each, and writes the scores.

    The options are those of `wc-jax evaluate`. Several hosts share the segments, and the first writes the new folder
    `out`. `baseline_cache` keeps the baselines' scores, for further calls with the same data and networks.
    """
    recordings = model.open_recordings(data)
    model = model.for_game(recordings.game)
    game = model.game
    recordings = dataclasses.replace(recordings, game=game)
    cache = {} if baseline_cache is None else baseline_cache
    named = segments_of(model, recordings, seconds=seconds, stretches=stretches)
    names = list(named)
    segments = list(named.values())
    if not names:
        wanted = "life" if game.respawns else "view"
        raise InputError(f"{data}: no held-out match has a {wanted} of {seconds} s; lower --seconds")
    other = read_json(against / METRICS, dict) if against else {}
    scored_rounds = dict.fromkeys(segment.round for segment in segments)
    trained_on = set(model.bundle.provenance.get("trained_on", ()))
    if seen := [str(round_id) for round_id in scored_rounds if recordings.play_hash(round_id) in trained_on]:
        raise InputError(f"{data}: {model.name} was trained on round {seen[0]}, under whatever number; score others")
    rounds = round_hashes(recordings, map(str, scored_rounds))
    if against and (other.get("stretches"), other.get("rounds")) != (names, rounds):
        raise InputError(
            f"--against: {against} scored other segments or other files; use its --data, --seconds and --stretches"
        )
    generate = video_maker(model, states=states, scene=scene, field=field)
    metric_models = MetricModels(
        model.state_model if model.has_state_model else None,
        pretrained.Perceptual(perceptual) if perceptual else None,
        pretrained.ClipFeatures(fvd) if fvd else None,
        pretrained.PersonDetector(detector) if detector else None,
        pretrained.Loftr(matcher) if matcher else matching.sift,
    )

    def own_results(draft: Path | None) -> Iterator[_Result]:
        examples = held_out.examples(recordings, list(hosts.share(segments)), model.clock, model.autoencoder)
        for (index, segment), example in zip(hosts.share(list(enumerate(segments))), examples, strict=True):
            scorer = Scorer(example, metric_models)
            video = generate(example, scorer.replay, seed + index)
            key = segment, model.bundle.autoencoder.fingerprint
            if key not in cache:
                cache[key] = {name: scorer.score(x) for name, x in _baselines(example, model.autoencoder).items()}
            if draft and not index:
                _write_comparison(draft / "comparison.mp4", model, example, video)
            track = scorer.track(video.published) if video.published is not None and example.game_round.mesh else None
            yield _Result({"model": scorer.score(video)} | cache[key], track, video.pictures if clips else None)

    scored = collections.defaultdict(list)
    tracked = {}
    by_match = _by_match(segments)
    with atomic_folder(out) if hosts.is_first() else contextlib.nullcontext() as draft:
        results = hosts.in_order(own_results(draft), len(segments))
        progress = tqdm(results, "Evaluating", len(segments), unit="segment", disable=not draft)
        for segment, result in zip(segments, progress, strict=True):
            for name, row in result.rows.items():
                scored[name].append(row)
            if result.track is not None:
                tracked[segment] = result.track
            if draft and result.views is not None:
                _write_clips(draft / "clips", game, segment, result.views)
        if not draft:
            return

        summaries = _summaries(scored, by_match, game.fps)
        metrics: Record = {
            "model": model.name,
            "data": data,
            "states": states,
            "tracking": model.tracking,
            "scene": scene,
            "field": field,
            "seconds": seconds,
            "seed": seed,
            "few_steps": model.few_steps,
            "steps": model.spec.denoising_steps,
            "against": against and str(against),
            "detector": detector or "suit colours",
            "matcher": matcher or "SIFT",
            "perceptual_network": perceptual,
            "fvd_network": fvd,
            **summaries.pop("model"),
        }
        if tracked:
            metrics |= scores.summarise_tracking(list(tracked.values()), _by_match(tracked), game.fps)
        if model.has_state_model and model.state_model.floors:
            metrics |= combat.summarise(list(map(recordings.round, scored_rounds)), model.state_model.floors)
        metrics |= {"baselines": summaries, "stretches": names, "by_stretch": scores.by_segment(scored["model"])}
        metrics |= {"matches": by_match.matches, "rounds": rounds, "weights": weights_hash(model)}
        if against:
            metrics |= {f"{name}_difference": gap for name, gap in differences(metrics, other).items()}
        write_json(draft / METRICS, metrics)
        report.write(draft / "report.html", metrics, draft / "comparison.mp4")
    print(*report.summary(metrics), sep="\n", end="\n\n")
    print(report.as_text(report.transposed(report.table(report.videos_of(metrics)))))
    print(f"\n{report.as_text(report.details(metrics))}\nWrote {out / 'report.html'}")
