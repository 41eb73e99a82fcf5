"""The networked commands as processes of their own, with the shipped model, and the page in headless Chromium."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests import counter_strike as cs
from tests.network import eventually
from wc_jax.cli.main import main
from wc_jax.data import layout
from wc_jax.net.session_config import free_addresses
from wc_jax.weights import bundle

pytestmark = pytest.mark.slow
CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH, or its path in CHROMIUM")
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
PIXELS = "c => [...c.getContext('2d').getImageData(0, 50, c.width, 1).data]"
TURN_BY_MOUSE = f"""async () => {{
  const pixels = () => ({PIXELS})(document.querySelector("figure > canvas")), before = pixels();
  dispatchEvent(new MouseEvent("mousemove", {{ movementX: 300 }}));
  await new Promise(requestAnimationFrame);
  return [before, pixels()];
}}"""


@contextlib.contextmanager
def play(folder, *options, ending=signal.SIGTERM):
    """Yields the page's link."""
    command = [sys.executable, "-m", "wc_jax.cli.main", "play", "--port", "0", *map(str, options)]
    folder.mkdir(exist_ok=True)
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
            process.send_signal(ending)
            assert process.wait(60) == 0
        finally:
            process.kill()


@contextlib.contextmanager
def forwarded(link):
    """As `ssh -L` does."""
    target = "127.0.0.1", int(link.split(":")[2].strip("/"))

    def pump(source, sink):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(target)
                for ends in pair, pair[::-1]:
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://localhost:{listener.getsockname()[1]}/"


@contextlib.contextmanager
def browser():
    """Yields a function that opens a tab and presses any seat's button."""
    errors = []

    def sit(link, button=None, **options):
        tab = chromium.new_page(viewport={"width": 1200, "height": 760}, **options)
        tab.on("pageerror", lambda error: errors.append(error))
        tab.goto(link)
        if button:
            tab.click(button)
            expect(tab.locator("#fps")).to_contain_text("fps", timeout=120_000)
        return tab

    with sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=CHROMIUM, args=QUIET.split())
        yield sit
    assert not errors


def position(tab, slot):
    text = eventually(lambda: re.search(r"(-?\d+), (-?\d+)", tab.inner_text(f"#peer-{slot}")))
    return np.array(text.groups(), float)


def check_a_race_a_reload_and_touch(link, sit):
    """Seat 1 is being kept for a tab that has gone, and seat 0 is taken."""
    tab = sit(link, has_touch=True)
    expect(tab.locator("#welcome")).to_be_visible()
    eventually(
        lambda: len(set(tab.locator("#map").evaluate(PIXELS.replace("50", "0").replace("1)", "c.height)")))) > 20
    )
    tab.evaluate("document.getElementById('seat-0').onclick()")  # As if it had still looked free.
    expect(tab.locator("#notice")).to_contain_text("Someone else has seat 0")
    tab.click("#seat-1", timeout=60_000)
    expect(tab.locator("#seat-1")).to_contain_text("you")
    tab.reload()
    expect(tab.locator("#seat-1")).to_contain_text("you")
    expect(tab.locator("#fps")).to_contain_text("fps", timeout=120_000)

    touch = tab.context.new_cdp_session(tab)
    for start, end in ((700, 300), (600, 300)), ((200, 300), (200, 380)):  # To turn, and to walk backwards.
        before = picture(tab)
        for kind, (x, y) in ("touchStart", start), ("touchMove", end):
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
        eventually(lambda before=before: np.abs(picture(tab) - before).mean() > 5)
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    tab.close()


def picture(tab, index=0):
    return np.array(tab.locator("#views figure > canvas").nth(index).evaluate(PIXELS), float)


@needs_chromium
def test_a_key_in_one_tab_moves_that_player_in_another_and_a_guest_joins(tmp_path):
    guest_address, inside = free_addresses(2)
    hosting = (
        "--players",
        3,
        "--invite",
        f"guest.json={guest_address}",
        "--address",
        inside.replace("127.0.0.1", "localhost"),
        "--listen",
        inside,
    )
    with browser() as sit, contextlib.ExitStack() as host:
        link = host.enter_context(play(tmp_path / "host", *hosting, ending=signal.SIGHUP))
        with forwarded(link) as outside:
            first = sit(link, "#seat-0")
            second = sit(outside, "#seat-1")
            expect(second.locator("#seat-0")).to_be_disabled()
            start = position(second, 0)
            before = picture(first)
            for key in ("KeyS", "ArrowLeft"):
                first.keyboard.down(key)
            eventually(lambda: np.linalg.norm(position(second, 0) - start) > 100)
            eventually(lambda: np.abs(picture(first) - before).mean() > 10)
            expect(first.locator("#delay")).to_contain_text("ms")
            second.click("#views figure")
            eventually(lambda: second.evaluate("document.pointerLockElement !== null"))
            before, after = second.evaluate(TURN_BY_MOUSE)
            assert np.abs(np.subtract(after, before)).mean() > 3
            second.evaluate("document.exitPointerLock()")
            second.check("#depth")
            eventually(lambda: np.diff(picture(second).reshape(-1, 4)[:, :2]).mean() < -8)  # Its colours are warm.
            expect(second.locator("#peer-2")).to_contain_text("not here yet")
            second.close()
            check_a_race_a_reload_and_touch(link, sit)
        with play(tmp_path / "guest", "--join", tmp_path / "host" / "guest.json") as other:
            guest = sit(other, "#seat-2")
            for tab, peer in (guest, "#peer-0"), (first, "#peer-2"):
                expect(tab.locator(peer)).to_contain_text("in time", timeout=120_000)
            first.click("#spectate")
            eventually(lambda: picture(first, 2).reshape(-1, 4)[:, :3].mean() > 10)
            expect(first.locator("#seat-0")).to_contain_text("you")
            host.close()
            expect(first.locator("#notice")).to_contain_text("The game has stopped")
            expect(guest.locator("#notice")).to_contain_text("The host has left", timeout=60_000)
    assert not (tmp_path / "host" / "guest.json").exists()


@needs_chromium
def test_a_bot_kills_a_player_who_respawns_and_kills_it(tmp_path):
    """The shipped model has no button to fire, so its players shoot by walking forward."""
    rounds = shutil.copytree(bundle.locate("shipped:rounds"), tmp_path / "rounds")
    rule = {"button": "forward", "health": 100, "damage": 50, "frames_dead": 40}
    (rounds / "game.json").write_text(json.dumps(json.loads((rounds / "game.json").read_text()) | {"combat": rule}))
    with play(tmp_path, "--data", rounds, "--players", 2) as link, browser() as sit:
        tab = sit(link, "#seat-0")
        expect(tab.locator(".banner")).to_contain_text("You are dead", timeout=120_000)
        expect(tab.locator(".score")).to_contain_text(re.compile(r"Seat \d: [1-9]"))
        expect(tab.locator(".health")).to_have_text("100", timeout=60_000)
        for key in "KeyW", "ArrowLeft":
            tab.keyboard.down(key)
        expect(tab.locator(".notes")).to_contain_text("You killed seat", timeout=120_000)
        expect(tab.locator(".score")).to_contain_text(re.compile("You: [1-9]"))


@needs_chromium
def test_the_page_plays_a_model_of_counter_strike(tmp_path):
    cs.write_release(tmp_path / "release", tmp_path / "model", cs.FRAME, dtype="float32", opening_blocks=0)
    cs.write_published_round(tmp_path, "dust2_r09", layout.RoundId(2392774, "de_dust2", 9), [5, 6], (8, 10, 48))
    with play(tmp_path, "--model", "model", "--data", ".", "--players", 2) as link, browser() as sit:
        tab = sit(link, "#seat-6")
        expect(tab.locator("#help")).to_contain_text("Space: jump")
        expect(tab.locator("#peer-5")).to_contain_text("in time")
        before = picture(tab)
        eventually(lambda: (picture(tab) != before).any())


def test_three_processes_in_lockstep_play_as_the_mesh_does(tmp_path):
    options = "--clients", "3", "--seconds", "3"
    for transport in ("mesh", "network"):
        main(["rollout", *options, "--transport", transport, "--out", str(tmp_path / transport)])
    for slot in range(3):
        retrieved, states, latents = (
            np.abs(np.subtract(*(np.load(tmp_path / way / f"client_{slot}/{name}.npy") for way in ("mesh", "network"))))
            for name in ("retrieved", "states", "latents")
        )
        assert not retrieved.any()
        assert states.max() < 1e-3
        # Now and then rounding moves an edge of the priors' image by a pixel, which changes that token in one block.
        assert np.sum(latents.max(-1) > 0.01) <= 8
        assert np.quantile(latents, 0.99) < 1e-3
    summary = json.loads((tmp_path / "network" / "summary.json").read_text())
    assert summary["retrieved_from_peers"] > 0
    assert summary["fetched_mbps"] > 0
