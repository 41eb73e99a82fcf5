"""One peer's sockets, and sockets of the test's own that misbehave towards it."""

import contextlib
import json
import runpy
import time

import pytest
import zmq

from tests.network import CLIENT, LATENT_SPACE, eventually, session
from tests.paper import CONFIGS
from wc_jax.cli.main import main
from wc_jax.errors import InputError
from wc_jax.net.inbox import Inbox
from wc_jax.net.links import RATE, Links
from wc_jax.net.messages import Kind, Message, MessageCodec, Refused
from wc_jax.net.session_config import Keys

CODEC = MessageCodec(CLIENT, LATENT_SPACE)


def peer(config, keys, slot, codec=CODEC):
    inbox = Inbox(config, slot, codec)
    return Links(config, slot, keys[slot], codec, inbox), inbox


@contextlib.contextmanager
def dialled(config, claims, keys):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.routing_id = bytes([1 + claims]) + b"test"
        if keys:
            dealer.curve_publickey = keys.public.encode()
            dealer.curve_secretkey = keys.secret.encode()
            dealer.curve_serverkey = config.member(0).key.encode()
        dealer.connect(f"tcp://{config.member(0).address}")
        yield dealer


def column(slot, sequence, block=0, epoch=5, x=0.0, z=0.0):
    body = CODEC.blank(Kind.PLAYER_STATE)
    body["states"][:, 0] = body["path"][..., 0] = x
    body["states"][:, 2] = body["path"][..., 2] = z
    return CODEC.encode(Message(Kind.PLAYER_STATE, slot, epoch, sequence, block, body))


@pytest.mark.parametrize("secure", [True, False])
def test_bad_messages_are_dropped_and_counted_and_good_ones_still_pass(secure):
    config, keys = session(3, secure)
    links, inbox = peer(config, keys, 0)
    with links.open(), dialled(config, 1, keys[1]) as dealer:
        replays = column(1, 1), column(1, 2, epoch=6)
        restart = column(1, 1, epoch=6), column(1, 1)  # Its new epoch is the lower one.
        for data in *restart, *replays, b"", bytes(CODEC.largest + 1), column(2, 3), column(1, 4, 1, x=9000.0):
            dealer.send(data)
        dealer.send_multipart([column(1, 5), b"more"])
        dealer.send(column(1, 6, block=1))
        eventually(lambda: 1 in inbox.peers[1].states)
        assert links.dropped == {"replayed": 2, "malformed": 2, "oversized": 1, "impersonating": 1, "too_fast": 1}
        assert not inbox.peers[2].states
        dealer.send(bytes(5 << 20))
        eventually(lambda: links.dropped["disconnects"])


def test_only_a_listed_key_is_heard_and_only_for_its_own_slot():
    config, keys = session(3)
    links, inbox = peer(config, keys, 0)
    with links.open():
        for used, reason in (Keys.new(), "unauthenticated"), (None, "unauthenticated"), (keys[1], "impersonating"):
            links.dropped.clear()
            with dialled(config, 2, used) as dealer:
                dealer.send(column(2, 1))
                eventually(lambda: links.dropped[reason])  # noqa: B023
        assert not inbox.peers[2].epoch


def test_a_flood_of_fetches_is_cut_off():
    config, keys = session(2)
    links, _ = peer(config, keys, 0)
    with links.open(), dialled(config, 1, keys[1]) as dealer:
        for sequence in range(RATE):
            dealer.send(CODEC.encode(Message(Kind.FETCH, 1, 5, sequence, 0, {})))
        eventually(lambda: links.dropped["too_many"] > RATE / 2)


def test_both_sides_of_a_lockstep_name_the_autoencoder_that_differs():
    config, keys = session(2, mode="lockstep")
    ours, inbox = peer(config, keys, 0)
    theirs, their_mail = peer(config, keys, 1, MessageCodec(CLIENT, "cd" * 32))
    with ours.open(), theirs.open():
        for waiting, words in (
            (inbox, "slot 1 has the autoencoder cdcd"),
            (their_mail, "slot 0 has the autoencoder abab"),
        ):
            with pytest.raises(InputError, match=words):
                waiting.wait_for_all(lambda *_: False)


def test_a_peer_can_neither_leap_upwards_nor_run_our_clock_forward():
    inbox = Inbox(session(2)[0], 0, CODEC)
    inbox.deliver(CODEC.decode(column(1, 1)))
    zero = inbox.zero
    for data, reason in (column(1, 2, block=1, z=1e5), "too_fast"), (column(1, 3, block=2_000_000), "too_early"):
        with pytest.raises(Refused) as refusal:
            inbox.deliver(CODEC.decode(data))
        assert refusal.value.reason == reason
    assert (inbox.zero, list(inbox.peers[1].states)) == (zero, [0])


def test_a_link_that_gets_worse_is_noticed_and_one_late_greeting_is_not():
    inbox = Inbox(session(2)[0], 0, CODEC)
    seen = []
    for delay in (0.01, 0.5, 0.01, 0.5, 0.5, 0.5, 0.5):
        now = time.monotonic()
        inbox.deliver(Message(Kind.HELLO, 1, 1, 1, 0, CODEC.hello(now, now - delay)))
        seen.append(inbox.peers[1].round_trip > 0.4)
    assert seen == [False] * 6 + [True]
    assert inbox.peers[1].shortest_trip < 0.4


def test_lockstep_names_a_stuck_peer_that_still_greets():
    config, keys = session(2, mode="lockstep", timeout=1.2)
    ours, inbox = peer(config, keys, 0)
    with ours.open(), peer(config, keys, 1)[0].open(), pytest.raises(InputError, match="slot 1 has not gone on"):
        inbox.wait_for_all(lambda *_: False)


def test_lockstep_names_a_silent_peer():
    with pytest.raises(InputError, match="slot 1 has not gone on"):
        Inbox(session(2, mode="lockstep", timeout=0.01)[0], 0, CODEC).wait_for_all(lambda *_: False)


def test_sixteen_peers_of_the_papers_size_stay_within_their_bandwidth():
    script = runpy.run_path(str(CONFIGS.parent / "traffic.py"))
    pushed, whole = script["received_mbps"](script["paper_client"](), 2)
    assert 1 < pushed <= 1.5
    assert pushed + 3 < whole <= 4.7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peers": [{"slot": 0, "address": "192.0.2.1:8610"}]}, "not loopback, so every peer needs a key"),
        ({"peers": [{"slot": 0, "address": "127.0.0.1"}]}, "address must be HOST:PORT"),
        ({"peers": [{"slot": 0}, {"slot": 1}]}, "only one member without an address"),
        ({"peers": [{"slot": 1}]}, r"lists only the slots \[1\]"),
        ({"peers": [{"slot": 0, "key": Keys.new().public}]}, "--key: does not match"),
        ({"mode": "lockstep", "simulate": {"loss": 0.1}}, "lockstep needs every message"),
        ({"second": 3}, "second: unknown key"),
    ],
)
def test_a_bad_session_file_gets_one_line(tmp_path, changes, message):
    (tmp_path / "session.json").write_text(json.dumps({"format": 1, "peers": [{"slot": 0}]} | changes))
    with pytest.raises(SystemExit, match=message):
        main(["client", str(tmp_path / "session.json"), "--slot", "0", "--out", str(tmp_path / "out")])


def test_a_key_file_is_private_and_never_replaced(tmp_path, capsys):
    main(command := ["keys", "--out", str(tmp_path / "mine")])
    pair = json.loads((tmp_path / "mine").read_text())
    said = capsys.readouterr().out
    assert pair["public"] in said
    assert pair["secret"] not in said
    assert (tmp_path / "mine").stat().st_mode & 0o777 == 0o600
    with pytest.raises(SystemExit, match="already exists"):
        main(command)
