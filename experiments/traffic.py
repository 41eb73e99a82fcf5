"""The bandwidth that each of sixteen of the paper's clients receives, measured on loopback with no model running.

python experiments/traffic.py
"""

import contextlib
import time

from wc_jax.cli import process
from wc_jax.client.client import Client
from wc_jax.game import COUNTER_STRIKE, MAX_CLIENTS
from wc_jax.models import presets
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.spec import ModelSpec
from wc_jax.models.state.cells import CellTable
from wc_jax.models.state.spec import StateSpec
from wc_jax.net.inbox import Inbox
from wc_jax.net.links import Links
from wc_jax.net.messages import Kind, MessageCodec
from wc_jax.net.session_config import with_new_keys


def received_mbps(client: Client, blocks: int) -> tuple[float, float]:
    """Returns the Mbit/s that the busiest of 16 peers receives, first without and then with the fetched blocks.

    Every peer fetches a new bank entry for each of `blocks`. Greetings count as they come in real time, and the rest as
    it would at the game's pace.
    """
    codec = MessageCodec(client, "00" * 32)
    seconds = client.spec.clock.block_seconds
    config, keys = with_new_keys(range(MAX_CLIENTS), mode="lockstep")
    inboxes = [Inbox(config, slot, codec) for slot in config.slots]
    links = [Links(config, slot, keys[slot], codec, inbox) for slot, inbox in enumerate(inboxes)]
    with contextlib.ExitStack() as stack:
        for link in links:
            stack.enter_context(link.open())
        clock = time.monotonic()
        for block in range(blocks):
            update = codec.blank(Kind.BANK_UPDATE) | {"entry": codec.blank(Kind.BANK_UPDATE)["entry"] + block}
            for inbox in inboxes:
                inbox.keep(block, codec.blank(Kind.BLOCK), update["held"])
            for slot, (link, inbox) in enumerate(zip(links, inboxes, strict=True)):
                link.broadcast(Kind.PLAYER_STATE, block, codec.blank(Kind.PLAYER_STATE))
                link.broadcast(Kind.BANK_UPDATE, block, update)
                inbox.want((slot + 1) % MAX_CLIENTS, block)
                link.send((slot + 1) % MAX_CLIENTS, Kind.FETCH, block, {})
            for inbox in inboxes:
                inbox.wait_for_all(lambda _, peer, n=block: peer.last_update == n and all(peer.fetched.values()))  # type: ignore[misc]
            time.sleep(max(clock + (block + 1) * seconds - time.monotonic(), 0))
        elapsed = time.monotonic() - clock
        counts = [dict(link.received) for link in links]
    greetings = [count.pop(Kind.HELLO) / elapsed for count in counts]
    whole = [rate + sum(count.values()) / (blocks * seconds) for rate, count in zip(greetings, counts, strict=True)]
    pushed = [rate - count[Kind.BLOCK] / (blocks * seconds) for rate, count in zip(whole, counts, strict=True)]
    return 8e-6 * max(pushed), 8e-6 * max(whole)


def paper_client() -> Client:
    """Returns a client of the paper's size, whose messages can be counted without weights."""
    world: dict = {"game": COUNTER_STRIKE, "latent_shape": WanVae().latent_shape}
    state_spec = StateSpec(**world, cells=CellTable((1, 1, 1), ()))
    return Client(
        ModelSpec(**vars(presets.PAPER), stage=4, **world), state_spec, predicts_states=True, shares_scene=True
    )


def main() -> None:
    """Exchanges the messages of ten blocks."""
    print(
        "{:.2f} Mbit/s are pushed, and {:.2f} arrive with the fetched blocks".format(*received_mbps(paper_client(), 10))
    )


if __name__ == "__main__":
    process.run_script(main, __doc__)
