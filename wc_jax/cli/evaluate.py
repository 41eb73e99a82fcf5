"""`wc-jax evaluate`: scores a model on held-out rounds, beside the baselines that give the scores their scale."""

import collections
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data_pipeline.recordings import Round, Stretch
from wc_jax.cli.rollout import open_inputs
from wc_jax.client.replay import generate
from wc_jax.client.session import Session
from wc_jax.errors import InputError
from wc_jax.evaluation import scores
from wc_jax.evaluation.detector import Counts, count_players
from wc_jax.files import require_new, write_json
from wc_jax.game import BLOCK, VIDEO_PER_LATENT
from wc_jax.parallel.mesh import client_mesh
from wc_jax.weights import bundle


def _score(played: Round, stretch: Stretch, video: np.ndarray, recorded: np.ndarray) -> scores.Scored:
    """Frame 0 is given, so it is left out."""
    counts = []
    for slot, view in enumerate(video):
        share = played.screen_share(slot, stretch)
        counts.append(
            count_players(
                played.game, view[1:], stretch.states[1:], np.asarray(played.seat(slot).teams), slot, share[1:]
            )
        )
    return scores.Scored(scores.frame_error(video, recorded)[:, 1:], Counts(*np.stack(counts, 1)))


def _print_table(rows: dict[str, dict]) -> None:
    print(f"{'':20}{'rendered':>10}{'unmatched':>11}{'PSNR':>8}{'in the last second':>20}")
    for name, row in rows.items():
        cells = row["rendered"], row["unmatched"], row["psnr"], [None, *row["psnr_by_second"]][-1]
        text = [f"{cell['value']:.2f}" if cell else "-" for cell in cells]
        print(f"{name:20}{text[0]:>10}{text[1]:>11}{text[2]:>8}{text[3]:>20}")


def evaluate(
    out: Path,
    model: str = bundle.DEFAULT,
    data: str = bundle.ROUNDS,
    field: str = "on",
    seconds: float = 10.0,
    seed: int = 0,
) -> None:
    """Cuts each held-out round into stretches of `seconds`, and generates every player's view of each."""
    require_new(out)
    found, recordings = open_inputs(model, data)
    game, autoencoder = recordings.game, found.autoencoder
    slots, size, length = list(range(game.players)), autoencoder.config.size, BLOCK * game.blocks(seconds)
    starts = [
        (played, start)
        for played in map(recordings.round, recordings.split(held_out=True))
        if len(played.ticks) == game.players
        for start in range(0, min(map(played.latent_frames, slots)) - length, length)
    ]
    if not starts:
        raise InputError(f"{data}: no held-out match (1, 9, 17, ...) has all players for {seconds} s; lower --seconds")

    session = Session(found.spec, found.params, found.prompt, client_mesh(len(slots)), field=field == "on")
    scored = collections.defaultdict(list)
    for index, (played, start) in enumerate(tqdm(starts, "Evaluating", unit="stretch")):
        stretch = played.stretch(start * VIDEO_PER_LATENT * game.frame_stride, 1 + length)
        frames = stretch.source_frames
        recorded = np.stack([played.video(slot, size, len(frames), frames[0]) for slot in slots])
        blocks = generate(session, autoencoder, played.replay(slots, stretch, size), seed + index)
        videos = {
            "model": np.concatenate([video for _, video in blocks], 1),
            "recording": recorded,
            "autoencoded": np.asarray(autoencoder.decode(autoencoder.encode(recorded))[0]),
            "first_frame": np.broadcast_to(recorded[:, :1], recorded.shape),
        }
        for name, video in videos.items():
            scored[name].append(_score(played, stretch, video, recorded))

    rows = {name: scores.summarise(stretches, game.fps) for name, stretches in scored.items()}
    settings = {
        "model": model,
        "data": data,
        "field": field,
        "seconds": seconds,
        "seed": seed,
        "stretches": len(starts),
    }
    baselines = {name: row for name, row in rows.items() if name != "model"}
    write_json(out / "metrics.json", {**settings, **rows["model"], "baselines": baselines})
    _print_table(rows)
    print(f"Wrote {out / 'metrics.json'}")
