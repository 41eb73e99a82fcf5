"""How the shipped model's clients fare as messages are delayed and lost, and what sixteen of the paper's receive.

    python experiments/network.py --out runs/network

It plays in real time for about seven minutes, and writes `network.json` and `network.png`.
"""

import argparse
import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from data_pipeline import raycast
from data_pipeline.rounds import Round
from wc_jax import presets
from wc_jax.cli import process
from wc_jax.cli.client import replayed, session_source
from wc_jax.cli.models import open_inputs, open_program
from wc_jax.client.program import Program
from wc_jax.evaluation import intervals
from wc_jax.evaluation.detector import count_players
from wc_jax.files import require_new, staged_folder, write_json
from wc_jax.game import COUNTER_STRIKE
from wc_jax.models.cells import CellTable
from wc_jax.models.codecs.wan import WanVae
from wc_jax.net.peer import Peer
from wc_jax.net.roster import Member, Roster, Weather, free_addresses
from wc_jax.net.traffic import received_mbps
from wc_jax.spec import ModelSpec
from wc_jax.state_spec import StateSpec
from wc_jax.weights import bundle
from wc_jax.weights.bundle import Bundle

DELAYS = [Weather(delay, round(delay / 3, 3)) for delay in (0.0, 0.15, 0.3, 1.2)]
LOSSES = [Weather(0.15, 0.05, loss) for loss in (0.0, 0.1, 0.3, 0.6)]


def play(model: Bundle, played: Round, weather: Weather) -> list[dict[str, Any]]:
    """A row for each client of a session. It is scored against where the others said they were, heard or not."""
    game, members = played.game, tuple(Member(*row) for row in enumerate(free_addresses(len(played.views))))
    roster = Roster(members, round=str(played.id), simulate=weather)
    (replay, blocks) = session_source(played, model, roster)
    (program, weights) = open_program(model, None, "predicted", "on")
    sources = [replay.only(slot) for slot in roster.slots]
    peers = [Peer(roster, None, program, weights, model.autoencoder.fingerprint, source) for source in sources]
    runs = [replayed(peer, model.autoencoder, source, blocks) for peer, source in zip(peers, sources, strict=True)]
    with contextlib.ExitStack() as stack:
        for peer in peers:
            stack.enter_context(peer.links.open())
        sessions: list[list] = list(stack.enter_context(ThreadPoolExecutor(len(runs))).map(list, runs))
    drawn = np.stack([np.concatenate([block.states for block in made[1:]]) for made in sessions])
    said, rows = drawn.diagonal(0, 0, 2).swapaxes(1, 2), []
    for slot, made in enumerate(sessions):
        video = np.concatenate([block.video[0] for block in made[1:]])
        share = raycast.screen_share(game, played.mesh, said, slot)
        counts = count_players(game, video, said, replay.seats.teams[0], slot, share)
        gaps = np.delete(np.linalg.norm(drawn[slot, ..., :3] - said[..., :3], axis=-1), slot, 1)
        heard = gaps < game.far  # Else the peer was taken for gone.
        terms = {
            "rendered": (counts.rendered.sum(), counts.scored.sum()),
            "disagreement": (gaps[heard].sum(), heard.sum()),
        }
        terms["from_peers"] = sum(block.retrieved[0, 0] not in (-1, slot) for block in made), blocks
        rows.append(terms | peers[slot].traffic(blocks * game.block_seconds))
    return rows


def summarise(weather: Weather, rows: list[dict[str, Any]]) -> dict[str, Any]:
    rates = {name: intervals.ratio([row[name] for row in rows]) for name in ("rendered", "disagreement", "from_peers")}
    means = {name: np.mean([row[name] for row in rows]).round(4) for name in ("pushed_mbps", "fetched_mbps")}
    return dataclasses.asdict(weather) | rates | means | {"late_blocks": sum(row["late_blocks"] for row in rows)}


def plot(path: Path, results: dict[Weather, dict[str, Any]]) -> None:
    figure = Figure((8, 5), layout="constrained")
    sweeps = (
        ("Delay (ms), with a third of it as jitter", "delay", 1e3, DELAYS),
        ("Loss (%), at 150 ms", "loss", 100, LOSSES),
    )
    measures = ("rendered", "Rendered"), ("disagreement", "Position disagreement (u)")
    for row, (name, title) in zip(figure.subplots(2, 2, sharex="col", sharey="row"), measures, strict=True):
        for axes, (label, key, scale, sweep) in zip(row, sweeps, strict=True):
            value, low, high = np.array([list(results[weather][name].values()) for weather in sweep]).T
            axes.errorbar(
                [scale * getattr(w, key) for w in sweep], value, [value - low, high - value], fmt="o-", capsize=3
            )
            axes.set(xlabel=label, ylabel=title)
            axes.grid(alpha=0.3)
            axes.label_outer()
        row[0].set_ylim(0, 1 if name == "rendered" else None)
    figure.savefig(path, dpi=90)


def paper_program() -> Program:
    world: dict = {"game": COUNTER_STRIKE, "latent_shape": WanVae().latent_shape}
    heads = StateSpec(**world, cells=CellTable((1, 1, 1), ()))
    return Program(ModelSpec(**vars(presets.PAPER), stage=4, **world), heads, True, True)


def main(out: Path) -> None:
    require_new(out)
    model, recordings = open_inputs(bundle.DEFAULT, bundle.ROUNDS)
    rounds, results = [recordings.round(round_id) for round_id in recordings.split(held_out=True)], {}
    for weather in tqdm(dict.fromkeys(DELAYS + LOSSES), "Playing", unit="setting"):
        results[weather] = summarise(weather, [row for played in rounds for row in play(model, played, weather)])
    paper = dict(zip(("pushed_mbps", "with_fetches_mbps"), received_mbps(paper_program(), 10), strict=True))
    with staged_folder(out) as draft:
        write_json(draft / "network.json", {"sessions": list(results.values()), "paper_size": paper})
        plot(draft / "network.png", results)
    print(f"Wrote {out / 'network.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    with process.one_line_errors():
        process.start_quickly()
        main(parser.parse_args().out)
