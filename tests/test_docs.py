import re
from pathlib import Path

import jax
import numpy as np
import pytest

import wc_jax

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"
    for path in re.findall(r"`((?:wc_jax|data_pipeline|experiments|tests)/[\w/.]*)`", text):
        assert (ROOT / path).exists() or path.endswith("distance_channel.py"), path  # The reader writes that one.


def run_examples(page):
    """Returns the names that they define."""
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)), names)
    return names


@pytest.mark.slow
def test_the_combat_pages_example_prints_what_it_says(capsys):
    run_examples("combat.md")
    assert f"# {capsys.readouterr().out.strip()}\n" in (ROOT / "docs" / "combat.md").read_text()


@pytest.mark.slow
def test_the_agents_pages_examples_run(capsys):
    assert all(run_examples("agents.md")["truncations"].values())
    assert f"# {capsys.readouterr().out.strip()}\n" in (ROOT / "docs" / "agents.md").read_text()


@pytest.mark.slow
def test_the_api_pages_examples_run(tmp_path, monkeypatch, training_set):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "data").symlink_to(training_set)
    names = run_examples("api.md")
    assert (tmp_path / "views.gif").stat().st_size > 10_000
    assert (names["left"].poses[0, -1, 3] - names["right"].poses[0, -1, 3]) % 360 == pytest.approx(60, abs=0.1)
    assert names["clean"].shape == (2, 9, 6, 8, 96)
    assert names["video"].shape == (2, 9, 120, 160, 3)
    assert names["value"] == pytest.approx(0.2, abs=0.1)
    assert all(np.abs(x).max() > 0 for x in jax.tree.leaves(names["gradients"]["blocks"]))
    causal = wc_jax.load("shipped:stage3").dit(names["batch"])
    flow = jax.jit(causal.teacher_forced)(names["clean"], 0, names["noisy"], names["t"])
    assert np.square(flow - (names["noise"] - names["clean"]))[:, 1:].mean() < 0.3
