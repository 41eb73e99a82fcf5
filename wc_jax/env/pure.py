"""A pure environment, for `jax.jit`, `jax.vmap` and `jax.lax.scan`. It runs the same functions as a session."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from wc_jax.api.actions import ActionEncoder
from wc_jax.api.arguments import require_integer
from wc_jax.api.loading import load
from wc_jax.api.model import MAX_SEED, SceneMode, WorldModel
from wc_jax.api.starts import Start
from wc_jax.arrays import Array
from wc_jax.client import world
from wc_jax.client.client import Client, ClientState, Weights
from wc_jax.client.opening import client_at
from wc_jax.client.world import BlockInputs, BlockOutput
from wc_jax.env import tasks
from wc_jax.env.tasks import Situation, Task, TaskName
from wc_jax.errors import InputError
from wc_jax.game import MAX_CLIENTS
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.conditions import FieldMode
from wc_jax.world.frames import PlayerInfo, stack, take
from wc_jax.world.players import PlayerState
from wc_jax.world.retrieval import Rule

Observation = dict[str, jax.Array]
"""Each agent's `pose` [N, 5], and either `latents` [N, F, H, W, C] or `frames`, as uint8 [N, T, height, width, 3]."""

Actions = Mapping[str, Array]
"""Each agent's `buttons` [N, buttons] as booleans, and its `turn` [N, 2] in the block's degrees of yaw and pitch."""

Transition = tuple[Observation, "State", jax.Array, jax.Array, dict[str, jax.Array]]
"""The observation, the state, the rewards [N], whether the episode is over, and further information."""

_MOST_COUNTED = np.iinfo(np.int32).max  # A state holds its steps and its start as such integers.


def _poses(states: PlayerState) -> jax.Array:
    return jnp.column_stack([states.position, states.yaw, states.pitch])


class State(flax.struct.PyTreeNode):
    """One world."""

    start: jax.Array  # The index of its start.
    seed: jax.Array  # The seed with which a session would make the same video from there.
    steps: jax.Array
    situation: Situation
    clients: ClientState
    decoder: PyTree


class PureEnv(flax.struct.PyTreeNode):
    """The functions of one world of N agents. `make` builds it.

    It is a pytree of the weights and the starts. Pass it to a jitted function as an argument if they are large.
    """

    weights: Weights
    autoencoder: Autoencoder | None  # Without it, agents observe latents.
    starts: tuple[PlayerInfo, Array, BlockInputs]  # The arguments of `world.start`, for each start.
    client: Client = flax.struct.field(pytree_node=False)
    encoder: ActionEncoder = flax.struct.field(pytree_node=False)
    task: Task = flax.struct.field(pytree_node=False)
    max_steps: int = flax.struct.field(pytree_node=False)

    @property
    def num_agents(self) -> int:
        """The number of agents, N."""
        return self.client.spec.game.players

    def _observe(self, latents: jax.Array, poses: jax.Array, decoder: PyTree) -> tuple[Observation, PyTree]:
        """Returns the observation, in which frame 0 is repeated to fill a block, and the decoder's new state."""
        clock = self.client.spec.clock
        if self.autoencoder is None:
            return {"latents": latents.repeat(clock.block // latents.shape[1], 1), "pose": poses}, None
        frames, decoder = self.autoencoder.decode(latents, decoder)
        return {"frames": frames.repeat(clock.block_frames // frames.shape[1], 1), "pose": poses}, decoder

    def reset(self, key: jax.Array, start: jax.Array | int | None = None) -> tuple[Observation, State]:
        """Begins an episode with new noise, at a random start or at the one of that index."""
        start_key, seed_key = jax.random.split(key)
        start = jax.random.randint(start_key, (), 0, len(self.starts[1])) if start is None else jnp.asarray(start)
        seed = jax.random.randint(seed_key, (), 0, MAX_SEED)
        infos, latents, first = jax.tree.map(lambda x: jnp.asarray(x)[start], self.starts)
        clients = world.on_one_device(world.start, self.client, self.weights, seed, infos, latents, first)
        situation = Situation.of(self.client.spec.game, _poses(first.own.states[:, 0]), None, infos.teams[0])
        observation, decoder = self._observe(latents, situation.poses, None)
        return observation, State(start, seed, jnp.zeros((), int), situation, clients, decoder)

    def _next_block(self, state: State, inputs: BlockInputs) -> tuple[ClientState, BlockOutput]:
        def step(client: Client) -> tuple[ClientState, BlockOutput]:
            return world.on_one_device(world.step, client, self.weights, state.clients, inputs)

        opening = self.client.spec.sampling.opening_blocks
        if not opening:
            return step(self.client)
        branches = (functools.partial(step, client_at(self.client, index)) for index in (0, opening))
        return jax.lax.cond(state.steps < opening, *branches)

    def step_env(self, state: State, actions: Actions) -> Transition:
        """Generates a block, and goes on even if the episode is over. A turn is clipped to what the game allows.

        The information has `terminated`, which says whether the task has ended the episode, and not `max_steps`.
        """
        game = self.client.spec.game
        shapes = {"buttons": (self.num_agents, len(game.buttons)), "turn": (self.num_agents, 2)}
        if not isinstance(actions, Mapping) or {key: np.shape(x) for key, x in actions.items()} != shapes:
            raise InputError(f"actions: must be a dict of arrays with the shapes {shapes}")
        buttons = jnp.asarray(actions["buttons"])
        if jnp.issubdtype(buttons.dtype, jnp.floating):
            raise InputError("buttons: are floats; pass booleans, such as by sampling them")
        usual = take(state.clients.context.first.controls, np.s_[:, 0])
        inputs = self.encoder.of_arrays(buttons != 0, jnp.asarray(actions["turn"]), usual)
        clients, output = self._next_block(state, inputs)
        poses = _poses(output.players.states[0, -1])
        situation = Situation.of(game, poses, output.outcome and output.outcome.health, state.situation.teams)
        rewards, ended = map(jnp.asarray, self.task(state.situation, situation))
        observation, decoder = self._observe(output.latents, poses, state.decoder)
        state = state.replace(steps=state.steps + 1, situation=situation, clients=clients, decoder=decoder)
        return observation, state, rewards, ended | (state.steps >= self.max_steps), {"terminated": ended}

    def step(self, key: jax.Array, state: State, actions: Actions) -> Transition:
        """Returns `step_env`, but with the observation and the state of a new episode if this one is over."""
        observation, state, rewards, done, info = self.step_env(state, actions)
        observation, state = jax.lax.cond(done, lambda: self.reset(key), lambda: (observation, state))
        return observation, state, rewards, done, info


def make(
    model: WorldModel | str | os.PathLike = "doom",
    players: int = 2,
    *,
    task: TaskName | Task | None = None,
    max_steps: int = 32,
    decode: bool = False,
    starts: int | Sequence[Sequence[Start]] = 64,
    data: str | os.PathLike | None = None,
    map: str | None = None,
    scene: SceneMode | Rule = "on",
    field: FieldMode = "on",
) -> PureEnv:
    """Returns a pure environment.

    Args:
        model: A model, or what `wc_jax.load` takes.
        players: The number of agents. They join the teams in turn.
        task: "aim", "deathmatch", or a function as in `wc_jax.env.tasks`.
        max_steps: The most steps in an episode.
        decode: Whether agents observe pictures, or the latents, which is quicker.
        starts: How many random starts `reset` chooses from. Or a list of your own, each with a `Start` for each agent.
        data: The recordings from which random starts are taken. By default they are those that come with the model.
        map: The map that all starts are on. A game with one map needs none.
        scene: As in `WorldModel.session`. With "off", a step is quicker.
        field: With "off", no agent's view shows the others.
    """
    model = model if isinstance(model, WorldModel) else load(model)
    require_integer("players", players, 1, MAX_CLIENTS)
    require_integer("max_steps", max_steps, 1, _MOST_COUNTED)
    reward = tasks.find(task, model.game)
    if not isinstance(starts, Sequence):
        require_integer("starts", starts, 1, _MOST_COUNTED)
        starts = [model.random_starts(players, seed=seed, data=data, map=map) for seed in range(starts)]
    replays = [model.first_frame(players, starts=each, map=map) for each in starts]
    if not replays:
        raise InputError("starts: must have at least one entry; pass a number for random ones")
    client, weights = model.client(players=players, scene=scene, field=field)
    spec = client.spec.sampled(bank=min(client.spec.sampling.bank, max_steps))  # An episode cannot fill more.
    return PureEnv(
        weights=jax.device_put(weights),
        autoencoder=model.autoencoder if decode else None,
        starts=jax.device_put(stack((x.infos, x.first_latents, x.at(slice(1))) for x in replays)),
        client=dataclasses.replace(client, spec=spec),
        encoder=ActionEncoder(client.spec.game, replays[0], yaw_gain=model.bundle.yaw_gain),
        task=reward,
        max_steps=max_steps,
    )
