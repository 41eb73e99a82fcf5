"""The time from a key or a mouse turn to a changed picture, with two people seated, from the pixels of their pages.

    wc-jax play --players 2 &
    python experiments/latency.py http://127.0.0.1:8600/

It needs Chromium on the PATH, and Playwright, which `./run.sh setup` installs.
"""

import shutil
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from wc_jax.cli import process
from wc_jax.cli.options import Count

TRIALS = Path(__file__).with_suffix(".js")


def main(link: str, /, *, trials: Count = 24) -> None:
    """Seats two tabs at the `link` that `wc-jax play` prints, has both try some keys, and prints the times."""
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        tabs = [browser.new_page(viewport={"width": 1280, "height": 720}) for _ in range(2)]
        for seat, tab in enumerate(tabs):
            tab.goto(link)
            tab.click(f"#seat-{seat}")
            tab.click("#views figure")
        for tab in tabs:
            tab.evaluate(TRIALS.read_text(), trials)
        found = [tab.evaluate("window.trials") for tab in tabs]
    for name in ("key", "mouse"):
        times = np.concatenate([own[name] for own in found])
        print(
            f"{name}: median {np.median(times):.0f} ms, 95th percentile {np.quantile(times, 0.95):.0f}, of {len(times)}"
        )
    print(f"Frames a second: {[own['fps'] for own in found]}")


if __name__ == "__main__":
    process.run_script(main, __doc__)
