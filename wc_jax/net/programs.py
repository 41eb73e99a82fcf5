"""A client's functions as one peer runs them: compiled one by one, on the devices of its own mesh."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from wc_jax.arrays import Array
from wc_jax.client.carrying import Prefill
from wc_jax.client.client import Client, ClientState, Draft, Weights
from wc_jax.client.fighting import Heard
from wc_jax.client.mesh_driver import prefill_layout, with_weights
from wc_jax.client.scene import BankUpdate, SceneState, latest_block
from wc_jax.parallel import compiler
from wc_jax.world.retrieval import Choice
from wc_jax.world.table import PlayerTable


class Programs(NamedTuple):
    """A client's programs. The scene state and a carried prefill are large, so only those that need them get them."""

    review: Callable
    plan: Callable
    retrieve: Callable
    prefill: Callable
    draft: Callable  # Every version of a block comes from this one program, so equal inputs give equal bits.
    commit: Callable


def _apart(state: ClientState) -> tuple[ClientState, SceneState | None]:
    return state._replace(scene=None, prefill=None), state.scene


@functools.partial(jax.jit, static_argnums=0, static_argnames="owners")
def start(
    client: Client, *arguments: Any, owners: int, seed: int
) -> tuple[ClientState, SceneState | None, Prefill | None]:
    """Returns `Client.start`, with its scene state and its prefill apart from it."""
    state = client.start(*arguments, owners=owners, seed=seed)
    return *_apart(state), state.prefill


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def receive(
    client: Client, state: ClientState, scene: SceneState, slots: Array, updates: BankUpdate
) -> SceneState | None:
    """Returns the scene state after `Client.receive`."""
    return client.receive(state._replace(scene=scene), slots, updates).scene


@functools.lru_cache(maxsize=16)
def of(client: Client, mesh: Mesh) -> Programs:
    """Returns the programs of `client` on `mesh`."""

    def review(state: ClientState, number: int, heard: Heard | None) -> ClientState:
        state = state._replace(context=state.context.replace(blocks=jnp.full_like(state.context.blocks, number)))
        return client.review(client.hear(state, heard) if heard else state)

    def retrieve(state: ClientState, scene: SceneState, own: PlayerTable, lead: float, usable: Array) -> Choice:
        """Retrieves from the `usable` blocks [owners, n], for where the player will be `lead` blocks later."""
        before = state.context.latest.players.states.position[-1, state.context.info.slot]
        states = own.states.replace(
            position=own.states.position + lead * (own.states.position[-1] - before),
            yaw=own.states.yaw + lead * own.turns(client.spec.game)[..., 1].sum(),
        )
        scene = scene.replace(bank=scene.bank.keep_only(usable))
        return client.retrieve(state._replace(scene=scene), own.replace(states=states))

    def commit(weights: Weights, state: ClientState, scene: SceneState | None, draft: Draft) -> tuple:
        state, update = client.commit(weights, state._replace(scene=scene), draft)
        context = state.context
        return *_apart(state), (context.latest.latents, context.restarts, update, latest_block(context))

    def prefill(weights: Weights, earlier: Prefill | None, state: ClientState, *arguments: Any) -> Prefill:
        return client.prefill(weights, state._replace(prefill=earlier), *arguments)

    def draft(*arguments: Any) -> Draft:
        return client.draft(*arguments)._replace(prefill=None)  # Another draft may follow, so the first one is kept.

    carried = prefill_layout() if client.carries else P()
    jit: Callable = functools.partial(jax.jit, compiler_options=compiler.client_options(mesh))
    return Programs(
        review=jit(review),
        plan=jit(client.plan),
        retrieve=jit(retrieve),
        prefill=jit(with_weights(prefill, mesh, (carried, *(P(),) * 4), prefill_layout()), donate_argnums=1),
        draft=jit(with_weights(draft, mesh, (*(P(),) * 4, prefill_layout()), P())),
        commit=jit(commit, donate_argnums=2),
    )
