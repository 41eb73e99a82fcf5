"""How the shipped model's clients fare as messages are delayed and lost, and what sixteen of the paper's receive.

    python experiments/network.py --out runs/network

It plays in real time for about four minutes, which takes two cores, and writes `network.json` and `network.png`.
"""

import argparse
import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import wc_jax
from wc_jax import presets
from wc_jax.cli import process
from wc_jax.client.client import Client
from wc_jax.data import raycast
from wc_jax.data.rounds import Round
from wc_jax.evaluation import intervals, positions
from wc_jax.evaluation.detector import count_players
from wc_jax.evaluation.scores import f1_terms
from wc_jax.files import atomic_folder, require_new, write_json
from wc_jax.game import COUNTER_STRIKE
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.cells import CellTable
from wc_jax.net.peer import Peer
from wc_jax.net.session_config import Member, NetworkSimulation, SessionConfig, free_addresses
from wc_jax.net.traffic import received_mbps
from wc_jax.rollout.inputs import replay_for_peers
from wc_jax.rollout.peer import play_back
from wc_jax.spec import ModelSpec
from wc_jax.state_spec import StateSpec
from wc_jax.world import frames

DELAYS = [NetworkSimulation(delay, round(delay / 3, 3)) for delay in (0.0, 0.15, 0.3)]
LOSSES = [NetworkSimulation(0.3, 0.1, loss) for loss in (0.0, 0.3, 0.6)]
PLAYERS = 3


def play(model: wc_jax.WorldModel, game_round: Round, simulation: NetworkSimulation) -> list[dict[str, Any]]:
    """Returns a row for each client of a session. It is scored against where the others said they were."""
    game = dataclasses.replace(game_round.game, players=PLAYERS)
    members = tuple(Member(*row) for row in enumerate(free_addresses(PLAYERS)))
    config = SessionConfig(members, round=str(game_round.id), simulate=simulation)
    replay, blocks = replay_for_peers(game_round, model, config)
    replay = replay.crowded(PLAYERS)  # Nobody else is there, so every player that is drawn has come over the network.
    starts = [replay.only(slot) for slot in config.slots]
    latent_space = model.bundle.autoencoder.fingerprint
    peers = [
        Peer(config, *model.client(players=PLAYERS), start, keys=None, latent_space=latent_space) for start in starts
    ]
    runs = [play_back(peer, model.autoencoder, start, blocks=blocks) for peer, start in zip(peers, starts, strict=True)]
    with contextlib.ExitStack() as stack:
        for peer in peers:
            stack.enter_context(peer.links.open())
        sessions: list[list] = list(stack.enter_context(ThreadPoolExecutor(len(runs))).map(list, runs))

    drawn = [jax.tree.map(lambda *x: np.concatenate(x), *(step.states for step in steps[1:])) for steps in sessions]
    said = frames.stack((states[:, slot] for slot, states in enumerate(drawn)), 1)
    assert game_round.mesh is not None
    rows = []
    for slot, steps in enumerate(sessions):
        video = np.concatenate([step.frames[0] for step in steps[1:]])
        share = raycast.screen_share(game, game_round.mesh, said, slot)
        counts = count_players(game, video, said, teams=replay.teams, slot=slot, share=share)
        gaps = np.delete(np.linalg.norm(drawn[slot].position - said.position, axis=-1), slot, 1)
        heard = gaps < game.far  # Else the peer was taken for gone.
        places = drawn[slot].position
        present = places[..., 2] > -game.far
        steps_taken = np.linalg.norm(np.diff(places, axis=0), axis=-1)[present[1:] & present[:-1]]
        terms = {
            "f1": f1_terms(counts),
            "disagreement": (gaps[heard].sum(), heard.sum()),
            "from_peers": (sum(step.memory.owner[0] not in (-1, slot) for step in steps), blocks),
            "off_floor": int(
                (~positions.on_floor(game_round.mesh.floor_plan(game.eye_height), places[present][:, :2])).sum()
            ),
            "longest_step": float(steps_taken.max()),
        }
        rows.append(terms | peers[slot].traffic(blocks * model.clock.block_seconds))
    return rows


def summarise(simulation: NetworkSimulation, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the means of a setting's rows, with intervals."""
    rates = {name: intervals.ratio([row[name] for row in rows]) for name in ("f1", "disagreement", "from_peers")}
    means = {name: np.mean([row[name] for row in rows]).round(4) for name in ("pushed_mbps", "fetched_mbps")}
    totals = {name: sum(row[name] for row in rows) for name in ("late_blocks", "off_floor")}
    longest = {"longest_step": max(row["longest_step"] for row in rows)}
    return dataclasses.asdict(simulation) | rates | means | totals | longest


def plot(path: Path, results: dict[NetworkSimulation, dict[str, Any]]) -> None:
    """Draws F1 and the disagreement against delay and against loss."""
    figure = Figure((8, 5), layout="constrained")
    sweeps = (
        ("Delay (ms), with a third of it as jitter", "delay", 1e3, DELAYS),
        ("Loss (%), at 300 ms", "loss", 100, LOSSES),
    )
    measures = ("f1", "F1"), ("disagreement", "Position disagreement (u)")
    for row, (name, title) in zip(figure.subplots(2, 2, sharex="col", sharey="row"), measures, strict=True):
        for axes, (label, key, scale, sweep) in zip(row, sweeps, strict=True):
            value, low, high = np.array([list(results[simulation][name].values()) for simulation in sweep]).T
            axes.errorbar(
                [scale * getattr(w, key) for w in sweep], value, [value - low, high - value], fmt="o-", capsize=3
            )
            axes.set(xlabel=label, ylabel=title)
            axes.grid(alpha=0.3)
            axes.label_outer()
        row[0].set_ylim(0, 1 if name == "f1" else None)
    figure.savefig(path, dpi=90)


def paper_client() -> Client:
    """Returns a client of the paper's size, whose messages can be counted without weights."""
    world: dict = {"game": COUNTER_STRIKE, "latent_shape": WanVae().latent_shape}
    state_spec = StateSpec(**world, cells=CellTable((1, 1, 1), ()))
    return Client(
        ModelSpec(**vars(presets.PAPER), stage=4, **world), state_spec, predicts_states=True, shares_scene=True
    )


def main(out: Path) -> None:
    """Plays every setting, and writes the results into the new folder `out`."""
    require_new(out)
    model = wc_jax.load("doom")
    recordings = model.open_recordings()
    rounds = [recordings.round(round_id) for round_id in recordings.split(held_out=True)]
    results = {}
    for simulation in tqdm(dict.fromkeys(DELAYS + LOSSES), "Playing", unit="setting"):
        results[simulation] = summarise(
            simulation, [row for game_round in rounds for row in play(model, game_round, simulation)]
        )
    paper = dict(zip(("pushed_mbps", "with_fetches_mbps"), received_mbps(paper_client(), 10), strict=True))
    with atomic_folder(out) as draft:
        write_json(draft / "network.json", {"sessions": list(results.values()), "paper_size": paper})
        plot(draft / "network.png", results)
    print(f"Wrote {out / 'network.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    with process.one_line_errors():
        process.start_quickly()
        main(parser.parse_args().out)
