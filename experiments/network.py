"""How a model's clients fare as messages are delayed and lost.

    python experiments/network.py --out runs/network

Three peers play every held-out round with its recorded controls, in real time. That takes two cores for about five
minutes, and writes `network.json` and `network.png`.
"""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
from cyclopts import Parameter, validators
from matplotlib.figure import Figure
from tqdm import tqdm

import wc_jax
from wc_jax.cli import process
from wc_jax.cli.options import Local, Seconds
from wc_jax.data import raycast
from wc_jax.data.rounds import Round
from wc_jax.errors import InputError
from wc_jax.evaluation import intervals, paint, positions
from wc_jax.evaluation.detector import count_players
from wc_jax.evaluation.scores import f1_terms
from wc_jax.net.peer import Peer, PeerOutput
from wc_jax.net.session_config import Member, NetworkSimulation, SessionConfig, free_addresses
from wc_jax.rollout.inputs import replay_for_peers
from wc_jax.rollout.peer import play
from wc_jax.system.files import Record, atomic_folder, require_new, write_json
from wc_jax.world import frames
from wc_jax.world.bank import NOTHING
from wc_jax.world.table import video_states


def delayed(seconds: float) -> NetworkSimulation:
    """Returns a network with that delay, and a third of it as jitter."""
    return NetworkSimulation(seconds, round(seconds / 3, 3))


DELAYS = [delayed(seconds) for seconds in (0.0, 0.15, 0.3)]
LOSSES = [NetworkSimulation(0.3, 0.1, loss) for loss in (0.0, 0.3, 0.6)]
PLAYERS = 3
PAINT_MEASURES = "paint_disagreement", "paint_changes"


def decoded(model: wc_jax.WorldModel, first: np.ndarray, outputs: list[PeerOutput]) -> np.ndarray:
    """Returns the frames of a peer's blocks, which follow the latents `first` [1, 1, H, W, C]."""
    _, state = model.autoencoder.decode(first)
    blocks = []
    for output in outputs:
        pictures, state = model.autoencoder.decode(output.latents[None], state)
        blocks.append(pictures[0])
    return np.concatenate(blocks)


def session(
    model: wc_jax.WorldModel, game_round: Round, simulation: NetworkSimulation, seconds: float
) -> tuple[list[Record], Record]:
    """Returns a row for each client of a session, and the terms of their agreement on the paints.

    A view is scored against where the others said they were.
    """
    game = dataclasses.replace(game_round.game, players=PLAYERS)
    members = tuple(Member(*row) for row in enumerate(free_addresses(PLAYERS)))
    config = SessionConfig(members, round=str(game_round.id), seconds=seconds, simulate=simulation)
    replay, blocks = replay_for_peers(game_round, model, config)
    replay = replay.crowded(PLAYERS)  # Nobody else is there, so every player that is drawn has come over the network.
    starts = [replay.only(slot) for slot in config.slots]
    latent_space = model.bundle.autoencoder.fingerprint
    peers = [
        Peer(config, *model.client(players=PLAYERS), start, keys=None, latent_space=latent_space) for start in starts
    ]
    peers[0].warm_up()  # They share their compiled programs.
    runs = [play(peer, start, blocks) for peer, start in zip(peers, starts, strict=True)]
    with contextlib.ExitStack() as stack:
        for peer in peers:
            stack.enter_context(peer.exchange.links.open())
        played: list[list[PeerOutput]] = list(stack.enter_context(ThreadPoolExecutor(len(runs))).map(list, runs))

    # Peers may start at different blocks of the shared clock, and skip some. Only those that all made are compared.
    common = set.intersection(*({output.number for output in outputs} for outputs in played))
    sessions = [[output for output in outputs if output.number in common] for outputs in played]
    follows = np.diff(np.repeat(sorted(common), model.clock.block_frames)) <= 1
    drawn = [video_states(game, frames.concatenate(*(output.players for output in outputs))) for outputs in sessions]
    said = frames.stack((states[:, slot] for slot, states in enumerate(drawn)), 1)
    assert game_round.mesh is not None
    walls = game_round.mesh.floor_plan(game.eye_height)
    rows = []
    videos = {}
    for slot, outputs in enumerate(sessions):
        videos[slot] = video = decoded(model, starts[slot].first_latents, outputs)
        share = raycast.screen_share(game, game_round.mesh, said, slot)
        counts = count_players(game, video, said, teams=replay.teams, slot=slot, share=share)
        places = np.asarray(drawn[slot].position)
        gaps = np.delete(np.linalg.norm(places - said.position, axis=-1), slot, 1)
        heard = gaps < game.far  # Else the peer was taken for gone.
        present = places[..., 2] > -game.far
        steps = np.linalg.norm(np.diff(places, axis=0), axis=-1)[present[1:] & present[:-1] & follows[:, None]]
        terms = {
            "f1": f1_terms(counts),
            "disagreement": (gaps[heard].sum(), heard.sum()),
            "from_peers": (sum(output.retrieved[0] not in (NOTHING, slot) for output in outputs), len(outputs)),
            "off_floor": int((~positions.on_floor(walls, places[present][:, :2])).sum()),
            "longest_step": float(steps.max()),
        }
        rows.append(terms | peers[slot].exchange.traffic(blocks * model.clock.block_seconds))
    panels = paint.read_panels(game_round.id.folder(game_round.root))
    return rows, paint.terms(paint.sights(game, game_round.mesh, panels, said, videos))


def summarise(simulation: NetworkSimulation, sessions: list[tuple[list[Record], Record]]) -> Record:
    """Returns the means of a setting's sessions, with intervals."""
    rows = [row for clients, _ in sessions for row in clients]
    paints = {name: intervals.ratio([terms[name] for _, terms in sessions]) for name in PAINT_MEASURES}
    rates = {name: intervals.ratio([row[name] for row in rows]) for name in ("f1", "disagreement", "from_peers")}
    means = {name: np.mean([row[name] for row in rows]).round(4) for name in ("pushed_mbps", "fetched_mbps")}
    totals = {name: sum(row[name] for row in rows) for name in ("late_blocks", "off_floor")}
    longest = {"longest_step": max(row["longest_step"] for row in rows)}
    return dataclasses.asdict(simulation) | rates | paints | means | totals | longest


def plot(path: Path, results: dict[NetworkSimulation, Record]) -> None:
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


def main(
    *,
    out: Local,
    model: str = "doom",
    data: str | None = None,
    seconds: Seconds = 20,
    delay: Annotated[float | None, Parameter(validator=validators.Number(gte=0, lte=1))] = None,
) -> None:
    """Plays every setting, and writes the results into the new folder `out`.

    Args:
        model: A model that two cores can run three times over in real time.
        data: A folder of recordings. By default it is those that come with the model.
        seconds: The length of each game.
        delay: Play only with this many seconds of delay, and draw no picture.
    """
    require_new(out)
    world = wc_jax.load(model)
    recordings = world.open_recordings(data)
    rounds = [recordings.round(round_id) for round_id in recordings.split(held_out=True)]
    if not rounds:
        raise InputError("--data: has no held-out round; name other recordings")
    simulations = dict.fromkeys(DELAYS + LOSSES) if delay is None else [delayed(delay)]
    results = {}
    with tqdm(desc="Playing", total=len(simulations) * len(rounds), unit="game") as bar:
        for simulation in simulations:
            sessions = []
            for game_round in rounds:
                sessions.append(session(world, game_round, simulation, seconds))
                bar.update()
            results[simulation] = summarise(simulation, sessions)
    with atomic_folder(out) as draft:
        write_json(draft / "network.json", {"sessions": list(results.values())})
        if delay is None:
            plot(draft / "network.png", results)
    print(f"Wrote {out}")


if __name__ == "__main__":
    process.run_script(main, __doc__)
