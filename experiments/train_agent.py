"""Trains a policy to aim inside a world model, and tests it in the real game.

    python experiments/train_agent.py --out runs/agent

The same training also runs in the real game, and in the model with the other player hidden. Ten stages of the policy
are then ranked in both worlds. Running it again goes on after the last part that was finished.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
import policy
import scipy.stats
from matplotlib.figure import Figure
from policy import Experience
from tqdm import tqdm, trange

import wc_jax
from data_pipeline.doom.env import DoomEnv
from wc_jax.api.arguments import require_integer
from wc_jax.api.model import WorldModel
from wc_jax.api.starts import Start
from wc_jax.arrays import Params
from wc_jax.cli import process
from wc_jax.cli.options import Local
from wc_jax.evaluation import intervals
from wc_jax.models.conditions import FieldMode
from wc_jax.system.files import atomic_write, lock_workdir, write_json
from wc_jax.weights import tensors
from wc_jax.world.frames import stack, take

AGENTS = 2
STEPS = 20  # In an episode.
WORLDS = 10  # The episodes that are played at once, and between two updates.
STARTS = 200  # For training. Tests have others.
STAGES = 10
RANKING_EPISODES = 30

Play = Callable[[Params, np.ndarray, jax.Array], Experience]
"""Takes a policy, and the index of a start and a key for each episode."""


def in_model(model: WorldModel, starts: Sequence[list[Start]], field: FieldMode) -> Play:
    """Returns a function that plays all its episodes at once, as one compiled program."""
    env = wc_jax.env.make(model, AGENTS, task="aim", max_steps=STEPS, starts=starts, scene="off", field=field)

    def episode(params: Params, start: jax.Array, key: jax.Array) -> Experience:
        def step(carry: tuple, key: jax.Array) -> tuple[tuple, Experience]:
            observation, state = carry
            seen = observation["latents"][:, -1]
            choice, actions = policy.act(model.game, model.clock.block_frames, params, seen, key)
            observation, state, reward, _, _ = env.step_env(state, actions)
            return (observation, state), Experience(seen, choice, reward)

        return jax.lax.scan(step, env.reset(key, start), jax.random.split(key, STEPS))[1]

    return jax.jit(jax.vmap(episode, (None, 0, 0)))


def in_engine(model: WorldModel, starts: Sequence[list[Start]], env: DoomEnv) -> Play:
    """Returns a function that plays in the real game. The policy sees its pictures through the model's encoder."""

    @jax.jit
    def act(params: Params, pictures: np.ndarray, key: jax.Array) -> tuple:
        seen = model.autoencoder.encode(pictures[:, None])[:, 0]
        return seen, *policy.act(model.game, model.clock.block_frames, params, seen, key)

    def episode(params: Params, start: int, key: jax.Array) -> Experience:
        pictures, _ = env.reset(options={"starts": starts[start]})
        steps = []
        for step_key in jax.random.split(key, STEPS):
            seen, choice, actions = jax.device_get(act(params, np.stack(list(pictures.values())), step_key))
            pictures, rewards, *_ = env.step({agent: take(actions, n) for n, agent in enumerate(env.agents)})
            steps.append(Experience(seen, choice, np.array(list(rewards.values()), np.float32)))
        return stack(steps)

    return lambda params, indices, keys: stack(map(functools.partial(episode, params), indices, keys))


def train(play: Play, latent_shape: tuple[int, ...], updates: int, seed: int, title: str) -> dict:
    """Returns the mean reward before each update, and the `STAGES` of the policy, from untrained to finished."""
    key = jax.random.key(seed)
    params = policy.Policy().init(key, np.zeros(latent_shape))["params"]
    state = policy.OPTIMIZER.init(params)
    history = [params]
    rewards = []
    for number in (bar := trange(updates, desc=title, unit="update")):
        start_key, play_key, update_key = jax.random.split(jax.random.fold_in(key, number), 3)
        starts = np.asarray(jax.random.randint(start_key, (WORLDS,), 0, STARTS))
        played = play(params, starts, jax.random.split(play_key, WORLDS))
        params, state = policy.update(params, state, played, update_key)
        history.append(params)
        rewards.append(float(played.reward.mean()))
        bar.set_postfix(reward=rewards[-1])
    stages = stack(history[round(updates * share**1.5)] for share in np.linspace(0, 1, STAGES))  # It learns early.
    return {"rewards": np.array(rewards, np.float32), "stages": stages}


def test(play: Play, params: Params, episodes: int) -> np.ndarray:
    """Returns the mean reward of each episode. All policies and both worlds get the same starts and the same walks."""
    starts = STARTS + np.arange(episodes).reshape(-1, WORLDS)
    keys = jax.random.split(jax.random.key(0), starts.shape)
    return np.concatenate([play(params, *batch).reward.mean((1, 2)) for batch in zip(starts, keys, strict=True)])


def once(path: Path, make: Callable[[], dict]) -> dict:
    """Returns the arrays in `path`, which are made if it does not exist."""
    if not path.exists():
        arrays = make()
        with atomic_write(path) as draft:
            tensors.save(draft, arrays)
    return tensors.load(path)


def verdict(scores: dict[str, np.ndarray], ranked: dict[str, np.ndarray]) -> dict[str, intervals.Interval]:
    """Returns the real rewards, each policy's share of what training in the game gains, and how the ranks agree."""
    gains = {name: rewards - scores["random"] for name, rewards in scores.items()}
    results = {f"reward, {name}": intervals.ratio([(x, 1) for x in rewards]) for name, rewards in scores.items()}
    for name in ("model", "hidden"):
        results[f"share of the gain, {name}"] = intervals.ratio(np.stack([gains[name], gains["engine"]], 1))

    def correlation(episodes: np.ndarray) -> float:
        return scipy.stats.spearmanr(*(rewards[:, episodes].mean(1) for rewards in ranked.values())).statistic

    episodes = [[number] for number in range(ranked["model"].shape[1])]
    return results | {"rank correlation": intervals.pooled(episodes, correlation, draws=1000)}


def draw(path: Path, trained: dict[str, dict], ranked: dict[str, np.ndarray]) -> None:
    """Draws the learning curves, and each stage's reward in both worlds."""
    figure = Figure((9, 3.2), layout="constrained")
    curves = figure.add_subplot(121, xlabel="Episodes", ylabel="Reward in its own world", title="Learning to aim")
    labels = {"model": "In the model", "engine": "In the real game", "hidden": "In the model, opponent hidden"}
    for name, label in labels.items():
        curves.plot(WORLDS * np.arange(len(trained[name]["rewards"])), trained[name]["rewards"], label=label)
    curves.legend()
    ranks = figure.add_subplot(122, xlabel="Reward in the model", ylabel="In the real game", title="Ten policies")
    ranks.axline((0.1, 0.1), slope=1, color="lightgrey")
    ranks.plot(ranked["model"].mean(1), ranked["engine"].mean(1), "o")
    with atomic_write(path) as draft:
        figure.savefig(draft, format="png", dpi=90)


def main(
    *,
    out: Local,
    model: str = "doom",
    updates: int = 60,
    episodes: int = 100,
    seed: int = 0,
    allow_open_port: bool = False,
) -> None:
    """Trains, tests and ranks, in the folder `out`.

    Args:
        model: The world model. It must have learnt the Doom arena.
        updates: The length of each training.
        episodes: The real episodes of each test. It is rounded up to tens.
        allow_open_port: As for `wc-jax record`.
    """
    require_integer("--updates", updates, 1, 100_000)
    require_integer("--episodes", episodes, 1, 10_000)
    episodes = WORLDS * -(-episodes // WORLDS)
    world = wc_jax.load(model)
    real = DoomEnv(
        AGENTS, deathmatch=bool(world.game.combat), task="aim", last_frame=True, allow_open_port=allow_open_port
    )
    settings = {"model": model, "updates": updates, "episodes": episodes, "seed": seed}
    with lock_workdir(out, "agent.json", settings), contextlib.closing(real):
        starts = [world.random_starts(AGENTS, seed=n) for n in trange(STARTS + episodes, desc="Drawing starts")]
        plays = {
            "model": in_model(world, starts, "on"),
            "engine": in_engine(world, starts, real),
            "hidden": in_model(world, starts, "off"),
        }
        trained = {
            name: once(
                out / f"{name}.safetensors",
                functools.partial(train, play, world.spec.latent_shape, updates, seed, f"Training ({name})"),
            )
            for name, play in plays.items()
        }
        stages = [take(trained["model"]["stages"], stage) for stage in range(STAGES)]
        finished = {"random": stages[0]} | {name: take(run["stages"], -1) for name, run in trained.items()}

        def test_all() -> dict:
            return {name: test(plays["engine"], x, episodes) for name, x in tqdm(finished.items(), "Testing")}

        def rank(name: str) -> np.ndarray:
            count = min(RANKING_EPISODES, episodes)
            return np.stack([test(plays[name], x, count) for x in tqdm(stages, f"Ranking ({name})")])

        scores = once(out / "scores.safetensors", test_all)
        ranked = once(out / "ranked.safetensors", lambda: {name: rank(name) for name in ("model", "engine")})
        results = verdict(scores, ranked)
        write_json(out / "results.json", results)
        draw(out / "learning.png", trained, ranked)
    for name, found in results.items():
        print(f"{name}: {'{value:.2f} [{low:.2f}, {high:.2f}]'.format(**found) if found else 'not known'}")
    print(f"Wrote {out / 'learning.png'}")


if __name__ == "__main__":
    process.run_script(main, __doc__)
