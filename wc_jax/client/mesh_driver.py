"""Clients on a device mesh, one or more to a device. Only their messages cross between devices, as collectives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from wc_jax.arrays import Array
from wc_jax.client import world
from wc_jax.client.carrying import Prefill
from wc_jax.client.client import Client, ClientState, Weights
from wc_jax.client.opening import client_at
from wc_jax.client.world import BlockInputs, BlockOutput
from wc_jax.models import serving
from wc_jax.models.kv_cache import ClientCache
from wc_jax.parallel import compiler
from wc_jax.parallel.mesh import CLIENT, TENSOR
from wc_jax.world.frames import PlayerInfo


class ClientFunctions(NamedTuple):
    """A client's functions, mapped over the clients of a mesh and jitted."""

    start: Callable
    step: jax.stages.Wrapped
    inspect: Callable


_INPUTS_LAYOUT = BlockInputs(P(CLIENT), P(CLIENT), P())  # type: ignore[arg-type]


def prefill_layout(*clients: str) -> Prefill:
    """Returns how a prefill at rest is split over a mesh. That of several clients has their axis in front."""
    whole: Any = P(*clients)
    by_head: Any = P(*clients, None, None, None, TENSOR)
    return Prefill(ClientCache(by_head, whole), whole, whole, whole)


def state_layout(client: Client) -> ClientState:
    """Returns how the state of N clients is split over a mesh."""
    by_client: Any = P(CLIENT)
    layout = ClientState._make([by_client] * len(ClientState._fields))
    return layout._replace(prefill=prefill_layout(CLIENT)) if client.spec.carries_cache else layout


def with_weights(function: Callable, mesh: Mesh | AbstractMesh, inputs: tuple, outputs: object) -> Callable:
    """Returns `function` of the weights and other `inputs`, run on each device's part of them."""

    def mapped(weights: Weights, *arguments: object) -> object:
        layouts = (serving.layouts(weights), *inputs)
        # `check_vma` is off because the samplers' loops start from constants, which it takes to be replicated.
        return jax.shard_map(function, mesh=mesh, in_specs=layouts, out_specs=outputs, check_vma=False)(
            weights, *arguments
        )

    return mapped


@functools.lru_cache(maxsize=16)
def jitted_functions(client: Client, mesh: Mesh | AbstractMesh) -> ClientFunctions:
    """Returns the jitted functions of `client` on `mesh`. They are cached, so later sessions do not compile again."""
    state = state_layout(client)
    start = with_weights(
        functools.partial(world.start, client), mesh, (P(), P(CLIENT), P(CLIENT), _INPUTS_LAYOUT), state
    )
    step = with_weights(functools.partial(world.step, client), mesh, (state, _INPUTS_LAYOUT), (state, P(CLIENT)))
    return ClientFunctions(
        start=jax.jit(start),
        step=jax.jit(step, donate_argnums=1, compiler_options=compiler.client_options(mesh)),
        inspect=jax.jit(with_weights(jax.vmap(client.inspect, (None, 0)), mesh, (state,), P(CLIENT))),
    )


class MeshDriver:
    """Runs N clients on a mesh. Their state has N in front of every array."""

    def __init__(self, client: Client, weights: Weights, mesh: Mesh) -> None:
        """Takes `weights` as `WorldModel.on_mesh` has placed them. Any others are copied there in every step."""
        self.client = client
        self.mesh = mesh
        self._weights = weights
        self._programs = jitted_functions(client, mesh)

    def start(self, infos: PlayerInfo, latents: Array, first: BlockInputs, *, seed: int) -> ClientState:
        """Returns the state at frame 0, whose `latents` are [N, 1, H, W, C]."""
        return self._programs.start(self._weights, seed, infos, latents, first)

    def step(self, state: ClientState, inputs: BlockInputs, index: int) -> tuple[ClientState, BlockOutput]:
        """Advances all clients by block number `index`. The buffers of `state` are donated."""
        return jitted_functions(client_at(self.client, index), self.mesh).step(self._weights, state, inputs)

    def compile_ahead(self, state: ClientState, inputs: BlockInputs) -> None:
        """Compiles the program that follows any opening blocks, so that it does not hold a session up later."""
        if client_at(self.client, 0) != self.client:
            self._programs.step.lower(self._weights, state, inputs).compile()

    def inspect(self, state: ClientState) -> tuple[jax.Array | None, jax.Array | None]:
        """Returns `Client.inspect` of every client."""
        return self._programs.inspect(self._weights, state)
