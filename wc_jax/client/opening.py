"""How the released model starts a round. Its first `sampling.opening_blocks` blocks attend to the whole round so far.

That equals a KV cache that only grows, on which the release was also distilled. Nothing else knows of opening blocks.
"""

import dataclasses

import jax
import jax.numpy as jnp

from wc_jax.client import view_geometry
from wc_jax.client.block import Context
from wc_jax.client.client import Client
from wc_jax.client.closed_loop import ClosedLoopState
from wc_jax.client.depths import DepthCache
from wc_jax.client.window import Memory, Noise, Shown, SlidingWindow
from wc_jax.world.frames import Frames, Window, take


@dataclasses.dataclass(frozen=True)
class GrowingWindow(SlidingWindow):
    """A window with room for all earlier frames. Each keeps the noise that it first had, and rays start at frame 0."""

    def _context_key(self, of_round: jax.Array, of_block: jax.Array) -> jax.Array:
        return of_round

    def show(
        self, first: Window, recent: Frames, target: Frames, held: jax.Array, noise: Noise, memory: Memory | None
    ) -> Shown:
        noise = noise._replace(recent=jnp.roll(noise.recent, self.room - held, 0))
        shown = super().show(first, recent, target, held, noise, memory=None)
        window = shown.window if self.model.conditioning.history_in_training else shown.window.without_history()
        return shown._replace(window=window, anchor=jnp.zeros_like(shown.anchor))


@dataclasses.dataclass(frozen=True)
class OpeningClient(Client):
    """A client during its opening blocks. It stores blocks, but retrieves none and drops none as idle."""

    @property
    def retrieves(self) -> bool:
        return False

    @property
    def carries(self) -> bool:
        return False

    @property
    def window(self) -> SlidingWindow:
        return GrowingWindow(self.spec, self.spec.kept_frames)

    def _seen_depth(self, depths: DepthCache) -> tuple[jax.Array, jax.Array]:
        return depths.seen(alone=True)

    def _reviewed(self, recent: Frames, loop: ClosedLoopState, depths: DepthCache) -> Frames:
        """Judges only the newest block, which keeps those labels and its cameras for the other opening blocks."""
        newest = take((loop.recent, depths.recent), slice(-self.spec.block, None))
        visible = view_geometry.visible(self.spec.game, *newest)
        return recent.replace(visible=recent.visible.at[-len(visible) :].set(visible))

    def _is_idle(self, before: Context, after: Context) -> jax.Array:
        return jnp.array(False)


def client_at(client: Client, index: int) -> Client:
    """Returns `client` as it generates its block number `index`."""
    return OpeningClient(**vars(client)) if index < client.spec.sampling.opening_blocks else client
