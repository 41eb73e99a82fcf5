import re
import subprocess
import sys
import typing

import pytest

from wc_jax.cli import model_commands
from wc_jax.cli.main import app, main
from wc_jax.client.scene import MemoryRule


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rolout", "Did you mean .rollout"),
        ("rollout", "--out"),
        ("rollout --out x --secnds 3", "Did you mean --seconds"),
        ("rollout --out x --seconds nan", "--seconds"),
        ("rollout --out x --clients 17", "--clients"),
        ("rollout --out x --steps 1.5", "--steps.*whole number"),
        ("evaluate --out x --field sideways", "Choose from"),
        ("prepare here --out x --size 72", "--size"),
        ("prepare here --out x --fit-autoencoder 0", "--fit-autoencoder"),
        ("rollout --out gs://nowhere/x", "not mounted"),
        ("bench --parts everything", "Choose from: .block"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert re.search(message, line)


def test_options_with_an_optional_or_repeated_value():
    def parsed(text):
        return app.parse_args(text.split())[1].arguments

    networks = parsed("evaluate --perceptual --fvd mine --out x")["scoring"].arguments
    assert networks == {"seconds": 10, "stretches": None, "perceptual": "microsoft/resnet-18", "fvd": "mine"}
    assert parsed("prepare here --fit-autoencoder --size 48 64 --out x")["size"] == (48, 64)
    study = parsed("ablate a b --set steps=8 --set x=(1,2) --set y=[3] --out x")
    assert (study["names"], study["set"]) == (("a", "b"), ["steps=8", "x=(1,2)", "y=[3]"])


@pytest.mark.parametrize("arguments", ["--help", "rollout --help", "bench --help", "rollout --secnds 3"])
def test_help_and_mistakes_import_nothing_slow(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "wc_jax.cli.main", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"jax", "numpy"}
    assert ("sage: wc-jax" in done.stdout) == ("--help" in arguments)


def test_evaluate_offers_every_rule_of_memory():
    offered, _ = typing.get_args(typing.get_type_hints(model_commands.evaluate)["scene"])
    assert set(typing.get_args(offered)) == {"off", *typing.get_args(MemoryRule)}
