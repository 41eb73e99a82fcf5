"""What a full session's messages weigh, measured on loopback with no model running."""

import contextlib
import time

from wc_jax.client.program import Program
from wc_jax.net.links import Links
from wc_jax.net.mail import Mail
from wc_jax.net.messages import Kind, Wire
from wc_jax.net.roster import MAX_PEERS, with_new_keys


def received_mbps(program: Program, blocks: int) -> tuple[float, float]:
    """By the busiest of 16 peers who fetch a new entry for every block: what is pushed, and that with the entries.

    Greetings count as they come in real time, and the rest as it would at the game's pace.
    """
    wire, seconds = Wire(program, "00" * 32), program.spec.game.block_seconds
    roster, keys = with_new_keys(range(MAX_PEERS), mode="lockstep")
    mails = [Mail(roster, slot, wire) for slot in roster.slots]
    links = [Links(roster, slot, keys[slot], wire, mail) for slot, mail in enumerate(mails)]
    with contextlib.ExitStack() as stack:
        for link in links:
            stack.enter_context(link.open())
        clock = time.monotonic()
        for block in range(blocks):
            notice = wire.blank(Kind.NOTICE) | {"entry": wire.blank(Kind.NOTICE)["entry"] + block}
            for mail in mails:
                mail.keep(block, wire.blank(Kind.BLOCK), notice["held"])
            for slot, (link, mail) in enumerate(zip(links, mails, strict=True)):
                link.broadcast(Kind.COLUMN, block, wire.blank(Kind.COLUMN))
                link.broadcast(Kind.NOTICE, block, notice)
                mail.want((slot + 1) % MAX_PEERS, block)
                link.send((slot + 1) % MAX_PEERS, Kind.FETCH, block, {})
            for mail in mails:
                mail.wait_for_all(lambda _, peer, n=block: peer.noticed == n and all(peer.fetched.values()))  # type: ignore[misc]
            time.sleep(max(clock + (block + 1) * seconds - time.monotonic(), 0))
        elapsed, counts = time.monotonic() - clock, [dict(link.received) for link in links]
    greetings = [count.pop(Kind.HELLO) / elapsed for count in counts]
    whole = [rate + sum(count.values()) / (blocks * seconds) for rate, count in zip(greetings, counts, strict=True)]
    pushed = [rate - count[Kind.BLOCK] / (blocks * seconds) for rate, count in zip(whole, counts, strict=True)]
    return 8e-6 * max(pushed), 8e-6 * max(whole)
