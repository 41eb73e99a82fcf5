"""A client's functions as one peer runs them: compiled one by one, on the devices of its own mesh."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from wc_jax.client import scene
from wc_jax.client.block import Prefill
from wc_jax.client.client import Client, ClientState, Draft, Weights
from wc_jax.client.mesh_driver import with_weights
from wc_jax.models.generator import KVCache
from wc_jax.parallel import compiler
from wc_jax.parallel.mesh import TENSOR
from wc_jax.world.bank import Retrieval
from wc_jax.world.table import PlayerTable

_PREFILL_LAYOUT = Prefill(KVCache(P(None, TENSOR), P()), P())  # type: ignore[arg-type]


class BlockPrograms(NamedTuple):
    """The programs of one kind of block. Only `retrieve` and `commit` are given the scene state, which is large."""

    review: Callable
    plan: Callable
    retrieve: Callable
    prefill: Callable
    draft: Callable  # Every version of a block comes from this one program, so equal inputs give equal bits.
    commit: Callable


start = jax.jit(Client.start, static_argnames=("self", "owners"))
receive = jax.jit(Client.receive, static_argnums=0, donate_argnums=1)


@functools.lru_cache(maxsize=16)
def for_block(client: Client, mesh: Mesh, *, opening: bool) -> BlockPrograms:
    """Returns the programs of an `opening` block, or of any other."""

    def review(state: ClientState, number: int) -> ClientState:
        context = state.context.replace(blocks=jnp.full_like(state.context.blocks, number))
        return client.review(state._replace(context=context), opening=opening)

    def retrieve(state: ClientState, own: PlayerTable, lead: float) -> tuple[Retrieval, jax.Array]:
        """Retrieves for where the player is heading, `lead` blocks later. Also returns the bank's block numbers."""
        assert state.scene is not None
        before = state.context.latest.players.states.position[-1, state.context.info.slot]
        states = own.states.replace(
            position=own.states.position + lead * (own.states.position[-1] - before),
            yaw=own.states.yaw + lead * own.turns(client.spec.game)[..., 1].sum(),
        )
        return client.retrieve(state, own.replace(states=states)), state.scene.bank.entries.block

    def prefill(*arguments: Any) -> Prefill:
        return client.draft(*arguments, opening=opening)[1]

    def draft(*arguments: Any) -> Draft:
        return client.draft(*arguments, opening=opening)[0]

    def commit(weights: Weights, state: ClientState, stored: Any, draft: Draft) -> tuple[ClientState, tuple]:
        state, update = client.commit(weights, state._replace(scene=stored), draft, opening=opening)
        context = state.context
        return state, (context.latest.latents, context.restarts, update, scene.latest_block(context))

    jit: Callable = functools.partial(jax.jit, compiler_options=compiler.client_options(mesh))
    return BlockPrograms(
        review=jit(review),
        plan=jit(client.plan),
        retrieve=jit(retrieve),
        prefill=jit(with_weights(prefill, mesh, (P(),) * 4, _PREFILL_LAYOUT)),
        draft=jit(with_weights(draft, mesh, (*(P(),) * 4, _PREFILL_LAYOUT), P())),
        commit=jit(commit, donate_argnums=2),
    )
