"""A session of clients on a recorded round, written as videos."""

import collections
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from wc_jax.api.model import SceneMode, States, WorldModel
from wc_jax.api.session import Step
from wc_jax.data import published
from wc_jax.data.rounds import Round
from wc_jax.evaluation.mosaic import Mosaic, MosaicWithReference
from wc_jax.parallel import hosts
from wc_jax.parallel.mesh import client_mesh
from wc_jax.rollout import outputs, processes
from wc_jax.rollout.inputs import replay_of
from wc_jax.system.files import Record, atomic_folder, write_json
from wc_jax.system.timing import CompileClock


def write_rollout(
    out: Path,
    model: WorldModel,
    game_round: Round,
    *,
    clients: int | None,
    seconds: float | None,
    states: States | None,
    scene: SceneMode | None,
    seed: int,
    transport: Literal["mesh", "network"],
) -> None:
    """Plays a round's controls back, and writes every client's view into the new folder `out`.

    The options are those of `wc-jax rollout`. On a mesh of several hosts all must call this, and the first one writes.
    """
    states, scene = model.modes(states, scene)
    views = len(game_round.views)
    if (
        not clients
        and transport == "mesh"
        and (clients := model.most_clients(views, states=states, scene=scene)) < views
    ):
        hosts.say(f"{clients} of the round's {views} players run a client, as more would not fit the devices.")
    replay, blocks = replay_of(game_round, model, clients=clients, seconds=seconds, states=states)
    slots = replay.infos.slot.tolist()
    client, _ = model.client(players=len(replay.teams), states=states, scene=scene)
    game = client.spec.game

    def on_mesh() -> Iterator[Step]:
        return model.replay(replay, seed=seed, states=states, scene=scene).play_back(blocks)

    if not hosts.is_first():
        collections.deque(on_mesh(), maxlen=0)
        return

    tiles = Mosaic(game, slots, replay.teams, size=model.frame_size, plan=outputs.floor_plan(game_round, replay))
    reference = published.reference_video(game_round.root)
    mosaic = MosaicWithReference(tiles, reference, "The authors' video") if reference else tiles
    summary: Record = {
        "model": model.name,
        "round": str(game_round.id),
        "clients": len(slots),
        "seconds": blocks * model.clock.block_seconds,
        "states": states,
        "scene": "on" if client.shares_scene else "off",
        "seed": seed,
        "steps": model.spec.denoising_steps,
        "transport": transport,
    }
    with atomic_folder(out) as draft:
        folders = {slot: draft / f"client_{slot}" for slot in slots}

        def drive(steps: Iterator[Step]) -> dict[str, int]:
            return outputs.drive(outputs.write_mosaic(steps, draft / "views.mp4", mosaic, fps=game.fps), blocks=blocks)

        if transport == "network":
            summary |= processes.run_clients(folders, model, data=game_round.root, summary=summary)
            summary |= drive(outputs.read_back(folders, model, blocks=blocks))
        else:
            used = client_mesh(len(slots), chips=model.chips).devices.ravel()
            print(f"Compiling {len(slots)} client(s) for {len(used)} x {used[0].device_kind} ...", flush=True)
            compiling = CompileClock()
            began = time.perf_counter()
            summary |= drive(outputs.write_clients(on_mesh(), list(folders.values()), model, blocks=blocks))
            rate = (1 + model.clock.block_frames * blocks) / (time.perf_counter() - began - compiling.seconds)
            summary |= {"compile_seconds": compiling.seconds, "fps_per_client": rate}
        write_json(draft / "summary.json", summary)
    print(f"Wrote {out / 'views.mp4'} ({summary['fps_per_client']:.3g} frames a second for each client)")
