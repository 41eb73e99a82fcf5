"""Times whole sessions through the Python API."""

import json
import time
from collections.abc import Iterator

import jax
import numpy as np

from wc_jax.api.actions import Action
from wc_jax.api.loading import load
from wc_jax.api.model import WorldModel
from wc_jax.api.session import Step
from wc_jax.api.starts import Start
from wc_jax.data import made_up
from wc_jax.env.pure import Actions, Observation, PureEnv, State, make
from wc_jax.game.clock import Clock
from wc_jax.rollout.inputs import replay_of
from wc_jax.system import timing

_WORLDS = 8
_STEPS = 5


def api_step_seconds(model: WorldModel, clients: int) -> float:
    """Returns the seconds of a `Session.step`, after enough blocks to fill the banks."""
    blank = np.zeros((*model.frame_size, 3), np.uint8)
    places = made_up.walks(clients, 1, seed=0)[:, 0].pose()
    starts = model.starts(clients) if model.name == "doom" else [Start(blank, pose) for pose in places]
    session = model.session(starts=starts, map=model.game.maps[0].name)
    actions = [
        Action(model.game.walk_buttons[:1], yaw=model.clock.block_frames * model.game.max_yaw_per_frame / 4)
    ] * clients
    for _ in range(max(model.spec.sampling.bank, model.spec.sampling.opening_blocks)):
        session.step(actions)
    return timing.median_seconds(lambda: session.step(actions).frames)


def world_steps_per_second(model: WorldModel, players: int) -> float:
    """Returns the steps of all worlds in a second, for a batch of episodes on latents and without scene state."""
    env = make(model, players, task="aim", starts=1, scene="off")
    _, states = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), _WORLDS))
    actions = {"buttons": np.eye(players, len(model.game.buttons), dtype=bool), "turn": np.ones((players, 2))}

    def episode(env: PureEnv, state: State, actions: Actions) -> tuple[Observation, jax.Array]:
        def step(state: State, _step: None) -> tuple[State, tuple[Observation, jax.Array]]:
            observation, state, rewards, _, _ = env.step_env(state, actions)
            return state, (observation, rewards)

        return jax.lax.scan(step, state, length=_STEPS)[1]

    return _WORLDS * _STEPS / timing.jitted_seconds(jax.vmap(episode, (None, 0, None)), env, states, actions)


def by_minute(clock: Clock, steps: Iterator[Step]) -> Iterator[dict[str, float]]:
    """Yields a row for each minute of game time.

    Its sharpness is the mean difference of neighbouring pixels, out of 255.
    """
    compiling = timing.CompileClock()
    rows = []
    before = time.perf_counter()
    for index, step in enumerate(steps):
        now = time.perf_counter()
        pixels = step.frames.astype(np.int16)
        rows.append((now - before, np.mean([np.abs(np.diff(pixels, axis=axis)).mean() for axis in (2, 3)])))
        before = now
        if index and index % clock.blocks(60) == 0:
            seconds, sharpness = np.array(rows).T
            yield {
                "minute": index // clock.blocks(60),
                "block_ms": round(1e3 * np.median(seconds), 1),
                "peak_mb": round(timing.peak_bytes() / 1e6),
                "compile_seconds": round(compiling.seconds, 1),
                "sharpness": round(sharpness.mean(), 2),
                "restarts": int(step.restarts.sum()),
            }
            rows.clear()
            compiling.spans.clear()


def play_for(minutes: int, clients: int) -> None:
    """Plays the shipped model, and prints `by_minute`."""
    model = load()
    seconds = 60.0 * minutes
    replay, _ = replay_of(model.open_round(), model, clients=clients, seconds=seconds, states="predicted")
    for row in by_minute(model.clock, model.replay(replay).play_back(minutes * model.clock.blocks(60))):
        print(json.dumps(row), flush=True)
