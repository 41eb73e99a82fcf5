"""`wc-jax evaluate`: scores a model on held-out rounds, beside the baselines that give the scores their scale."""

import collections
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data_pipeline import layout, raycast
from data_pipeline.recordings import Round, Stretch
from wc_jax.cli.rollout import open_heads, open_inputs
from wc_jax.client.conditions import FieldMode
from wc_jax.client.replay import Replay, generate
from wc_jax.client.session import Session
from wc_jax.errors import InputError
from wc_jax.evaluation import positions, scores
from wc_jax.evaluation.detector import Counts, count_players
from wc_jax.files import require_new, write_json
from wc_jax.game import BLOCK, VIDEO_PER_LATENT
from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import client_mesh
from wc_jax.state_spec import StateSpec
from wc_jax.weights import bundle
from wc_jax.world.frames import state_cameras, take


def _score(played: Round, video: np.ndarray, recorded: np.ndarray, states: np.ndarray, shares: list) -> scores.Scored:
    """Frame 0 is given, so it is left out."""
    teams = played.seat(0).teams
    counts = [count_players(played.game, view[1:], states[1:], teams, n, shares[n][1:]) for n, view in enumerate(video)]
    return scores.Scored(scores.frame_error(video, recorded)[:, 1:], Counts(*np.stack(counts, 1)))


def _track(
    heads: tuple[StateSpec, Params],
    mesh: np.ndarray,
    replay: Replay,
    stretch: Stretch,
    recorded_latents: np.ndarray,
    published: np.ndarray,
) -> scores.Tracked:
    game, rows = heads[0].game, []
    walls = raycast.floor_plan(mesh, published[0, 0, 2] + game.eye_height)
    for slot, states in enumerate(stretch.states.swapaxes(0, 1)):
        path, ticks = published[1:, slot, :3], replay.inputs.controls.ticks[slot]
        read, depth = positions.read_video(
            *heads, replay.seats.map_id[slot], recorded_latents[slot], ticks, states[0, :3]
        )
        cameras, tans = state_cameras(game, states[1:]), (game.tan_h, game.tan_v)
        true_depth = raycast.map_depth(mesh, cameras, tans, depth.shape[1:], game.far)
        alone = positions.dead_reckoning(game, take(replay.players, np.s_[:, slot]))
        truth, *tracks = map(positions.at_latent_frames, (states[1:, :3], path, alone))
        errors = np.linalg.norm(np.stack([*tracks, read]) - truth, axis=-1)
        rows.append((*errors, positions.on_floor(walls, path[:, :2]), scores.depth_accuracy(depth, true_depth)))
    return scores.Tracked(*map(np.stack, zip(*rows, strict=True)))


def _print_table(rows: dict[str, dict], tracking: dict[str, Any]) -> None:
    print(f"{'':20}{'rendered':>10}{'unmatched':>11}{'PSNR':>8}{'in the last second':>20}")
    for name, row in rows.items():
        cells = row["rendered"], row["unmatched"], row["psnr"], [None, *row["psnr_by_second"]][-1]
        text = [f"{cell['value']:.2f}" if cell else "-" for cell in cells]
        print(f"{name:20}{text[0]:>10}{text[1]:>11}{text[2]:>8}{text[3]:>20}")
    for name, cell in tracking.items():
        print(f"{name:41}{cell['value']:>8.2f}")


def evaluate(
    out: Path,
    model: str = bundle.DEFAULT,
    data: str = bundle.ROUNDS,
    states: str = "recorded",
    state_model: str | None = None,
    field: FieldMode = "on",
    seconds: float = 10.0,
    seed: int = 0,
) -> None:
    """Cuts each held-out round into stretches of `seconds`, and generates every player's view of each."""
    require_new(out)
    found, recordings = open_inputs(model, data)
    game, autoencoder, heads = recordings.game, found.autoencoder, open_heads(found, states, state_model)
    slots, size, length = list(range(game.players)), autoencoder.config.size, BLOCK * game.blocks(seconds)
    starts = [
        (played, start)
        for played in map(recordings.round, recordings.split(held_out=True))
        if len(played.ticks) == game.players
        for start in range(0, min(map(played.latent_frames, slots)) - length, length)
    ]
    if not starts:
        raise InputError(f"{data}: no held-out match (1, 9, 17, ...) has all players for {seconds} s; lower --seconds")

    session = Session(found.spec, found.params, found.prompt, client_mesh(len(slots)), heads, field)
    scored, tracked = collections.defaultdict(list), []
    for index, (played, start) in enumerate(tqdm(starts, "Evaluating", unit="stretch")):
        stretch = played.stretch(start * VIDEO_PER_LATENT * game.frame_stride, 1 + length)
        frames, replay = stretch.source_frames, played.replay(slots, stretch, size)
        recorded = np.stack([played.video(slot, size, len(frames), frames[0]) for slot in slots])
        latents, shares = autoencoder.encode(recorded), [played.screen_share(slot, stretch) for slot in slots]
        baselines = {
            "recording": recorded,
            "autoencoded": np.asarray(autoencoder.decode(latents)[0]),
            "first_frame": np.broadcast_to(recorded[:, :1], recorded.shape),
        }
        for name, video in baselines.items():
            scored[name].append(_score(played, video, recorded, stretch.states, shares))

        _, videos, parts = zip(*generate(session, autoencoder, replay, seed + index), strict=True)
        published = np.concatenate(parts)
        if heads:  # Players belong where the clients say they are, and there the recording has no labels.
            mesh = raycast.read_mesh(layout.mesh_path(played.root, played.id.map))
            shares = [np.asarray(raycast.screen_share(game, mesh, published, slot)) for slot in slots]
            tracked.append(_track(heads, mesh, replay, stretch, latents, published))
        scored["model"].append(_score(played, np.concatenate(videos, 1), recorded, published, shares))

    rows = {name: scores.summarise(stretches, game.fps) for name, stretches in scored.items()}
    tracking = scores.summarise_tracking(tracked, game.fps) if tracked else {}
    settings = {"model": model, "data": data, "states": states, "field": field, "seconds": seconds, "seed": seed}
    metrics = {**settings, "stretches": len(starts), **rows["model"], **tracking}
    write_json(out / "metrics.json", metrics | {"baselines": {name: rows[name] for name in baselines}})
    _print_table(rows, tracking)
    print(f"Wrote {out / 'metrics.json'}")
