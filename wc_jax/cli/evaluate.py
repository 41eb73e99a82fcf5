"""`wc-jax evaluate`: scores a model on held-out rounds, beside the baselines that give the scores their scale."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from data_pipeline import layout, raycast
from data_pipeline.doom import paint
from data_pipeline.recordings import Recordings
from data_pipeline.rounds import Round, Stretch
from wc_jax.cli import sources
from wc_jax.cli.models import open_inputs, open_program
from wc_jax.client.conditions import FieldMode
from wc_jax.client.replay import Replay, generate
from wc_jax.client.session import Session
from wc_jax.errors import InputError
from wc_jax.evaluation import positions, scores
from wc_jax.evaluation.detector import Counts, count_players
from wc_jax.files import read_json, require_new, write_json
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, video_frames
from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import client_mesh
from wc_jax.state_spec import StateSpec
from wc_jax.weights import bundle, state_bundle
from wc_jax.world.frames import state_cameras, take

_METRICS = "metrics.json"


class _Case(NamedTuple):
    played: Round
    stretch: Stretch
    recorded: np.ndarray  # [P, T, height, width, 3]


def _starts(recordings: Recordings, length: int) -> dict[layout.RoundId, range]:
    """The first latent frame of each stretch, in the held-out rounds that have all players."""
    rounds = map(recordings.round, recordings.split(held_out=True))
    return {
        played.id: range(0, min(map(played.latent_frames, played.ticks)) - length, length)
        for played in rounds
        if len(played.views) == played.game.players
    }


def _cases(recordings: Recordings, starts: dict, length: int, size: tuple[int, int]) -> Iterator[_Case]:
    frames = video_frames(1 + length)
    for played in (recordings.round(round_id) for round_id, some in starts.items() if some):
        firsts = [VIDEO_PER_LATENT * start for start in starts[played.id]]
        videos = np.stack([played.video(slot, size, firsts[-1] + frames) for slot in played.ticks])
        for first in firsts:
            stretch = played.stretch(first * played.game.frame_stride, 1 + length)
            yield _Case(played, stretch, videos[:, first : first + frames])


def _score(case: _Case, video: np.ndarray, states: np.ndarray, shares: list) -> scores.Scored:
    """Frame 0 is given, so it is left out."""
    game, teams = case.played.game, case.played.seat(0).teams
    counts = [count_players(game, view[1:], states[1:], teams, n, shares[n][1:]) for n, view in enumerate(video)]
    panels, mesh = paint.read_panels(case.played.id.folder(case.played.root)), case.played.mesh
    sights = paint.first_sights(game, mesh, panels, states, video) if mesh else (0, 0)
    return scores.Scored(scores.frame_error(video, case.recorded)[:, 1:], Counts(*np.stack(counts, 1)), sights)


def _track(
    heads: StateSpec, params: Params, case: _Case, replay: Replay, recorded_latents: np.ndarray, published: np.ndarray
) -> scores.Tracked:
    game, mesh, rows = heads.game, case.played.mesh, []
    assert mesh is not None
    walls = mesh.floor_plan(published[0, 0, 2] + game.eye_height)
    for slot, states in enumerate(case.stretch.states.swapaxes(0, 1)):
        path, ticks = published[1:, slot, :3], replay.inputs.controls.ticks[slot]
        read, depth = positions.read_video(
            heads, params, replay.seats.map_id[slot], recorded_latents[slot], ticks, states[0, :3]
        )
        true_depth = raycast.map_depth(game, mesh, np.asarray(state_cameras(game, states[1:])), heads.depth_grid)
        alone = positions.dead_reckoning(game, take(replay.players, np.s_[:, slot]))
        truth, *tracks = map(positions.at_latent_frames, (states[1:, :3], path, alone))
        errors = np.linalg.norm(np.stack([*tracks, read]) - truth, axis=-1)
        rows.append((*errors, positions.on_floor(walls, path[:, :2]), scores.depth_accuracy(depth, true_depth)))
    return scores.Tracked(*map(np.stack, zip(*rows, strict=True)))


def _print_table(rows: dict[str, dict], more: dict[str, Any]) -> None:
    print(f"{'':20}{'rendered':>10}{'unmatched':>11}{'right paint':>13}{'PSNR':>8}{'in the last second':>20}")
    for name, row in rows.items():
        cells = row["rendered"], row["unmatched"], row["right_paint"], row["psnr"], [None, *row["psnr_by_second"]][-1]
        text = [f"{cell['value']:.2f}" if cell else "-" for cell in cells]
        print(f"{name:20}{text[0]:>10}{text[1]:>11}{text[2]:>13}{text[3]:>8}{text[4]:>20}")
    for name, cell in more.items():
        if cell:
            print(f"{name:41}{cell['value']:>8.2f} [{cell['low']:.2f}, {cell['high']:.2f}]")


def evaluate(
    out: Path,
    model: str = bundle.DEFAULT,
    data: str = bundle.ROUNDS,
    states: str = "recorded",
    scene: str = "on",
    state_model: str | None = None,
    field: FieldMode = "on",
    seconds: float = 10.0,
    seed: int = 0,
    against: Path | None = None,
) -> None:
    """Cuts each held-out round into stretches of `seconds`, and generates every player's view of each."""
    require_new(out)
    folder = sources.model(model)
    found, recordings = open_inputs(folder, data)
    game, autoencoder = recordings.game, found.autoencoder
    slots, size, length = list(range(game.players)), autoencoder.config.size, BLOCK * game.blocks(seconds)
    starts = _starts(recordings, length)
    names = [f"{round_id}:{start}-{start + length}" for round_id, some in starts.items() for start in some]
    if not names:
        raise InputError(f"{data}: no held-out match has all players for {seconds} s; lower --seconds")
    other = read_json(against / _METRICS, dict) if against else {}
    if against and other.get("stretches") != names:
        raise InputError(f"--against: {against} scored other stretches; use its --data and --seconds")

    program, weights = open_program(found, state_model or state_bundle.beside(folder), states, scene, field)
    session = Session(program, weights, client_mesh(len(slots)))
    scored, tracked = collections.defaultdict(list), []
    cases = tqdm(_cases(recordings, starts, length, size), "Evaluating", len(names), unit="stretch")
    for index, case in enumerate(cases):
        played, stretch, recorded = case
        latents, shares = autoencoder.encode(recorded), [played.screen_share(slot, stretch) for slot in slots]
        baselines = {
            "recording": recorded,
            "autoencoded": np.asarray(autoencoder.decode(latents)[0]),
            "first_frame": np.broadcast_to(recorded[:, :1], recorded.shape),
        }
        for name, video in baselines.items():
            scored[name].append(_score(case, video, stretch.states, shares))

        replay = played.replay(slots, stretch, latents[:, :1])
        blocks = list(generate(session, autoencoder, replay, seed + index))
        published = np.concatenate([block.states for block in blocks])
        if program.heads and program.predicted:
            # Players belong where the clients say they are, and there the recording has no labels.
            shares = [raycast.screen_share(game, played.mesh, published, slot) for slot in slots]
        if program.heads and program.predicted and played.mesh:
            tracked.append(_track(program.heads, weights.heads, case, replay, latents, published))
        scored["model"].append(_score(case, np.concatenate([block.video for block in blocks], 1), published, shares))

    rows = {name: scores.summarise(stretches, game.fps) for name, stretches in scored.items()}
    terms = scores.by_stretch(scored["model"])
    more: dict[str, Any] = scores.summarise_tracking(tracked, game.fps) if tracked else {}
    if against:
        more |= {f"{name}_difference": scores.difference(own, other["by_stretch"][name]) for name, own in terms.items()}
    settings = {"model": model, "data": data, "states": states, "scene": scene, "field": field, "seconds": seconds}
    details = {"baselines": {name: rows[name] for name in baselines}, "stretches": names, "by_stretch": terms}
    write_json(out / _METRICS, {**settings, "seed": seed, **rows["model"], **more, **details})
    _print_table(rows, more)
    print(f"Wrote {out / _METRICS}")
