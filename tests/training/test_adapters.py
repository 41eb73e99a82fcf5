import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import wc_jax
from tests import runs
from tests.paper import load_config
from tests.small import SHIPPED_CLOCK, SMALL_MINI, assert_close, bound, first_window, normal, random_params, small_spec
from wc_jax.cli.main import main
from wc_jax.errors import InputError
from wc_jax.training.config import LoraConfig
from wc_jax.training.parameters import adapters
from wc_jax.training.parameters.merging import merged
from wc_jax.weights import bundle

SPEC = small_spec(2, generator={"text_dim": 8, "text_len": 40, "layers": 1})
PARAMS = random_params(SPEC)


def partition(parent=PARAMS, **settings):
    return adapters.Partition.of(dataclasses.replace(load_config(2, "tiny"), **settings), PARAMS, parent)


def test_adapters_change_nothing_at_first_and_merge_without_a_change():
    batch = first_window(5)

    @jax.jit
    def flow(params):
        return bound(SPEC, params, normal(1, 3, 8), batch).bidirectional(batch.frames.latents, np.full((1, 5), 500.0))

    part = partition(lora=LoraConfig(rank=2))
    fresh = part.trained(PARAMS, seed=0)
    assert_close(flow(adapters.joined(part.base(PARAMS), fresh)), flow(PARAMS), 1e-6)
    parts = part.base(PARAMS), jax.tree.map(lambda x: 0.1 * normal(*x.shape), fresh)
    adapted = adapters.joined(*parts)
    assert np.abs(flow(adapted) - flow(PARAMS)).mean() > 0.01
    assert_close(flow(jax.tree.map(np.asarray, merged(*adapters.separated(adapters.union(*parts))))), flow(adapted))


def test_what_a_stage_adds_always_trains_and_what_is_frozen_gets_no_adapter():
    parent = {name: part for name, part in PARAMS.items() if name != "ray_embedding"}
    part = partition(parent, lora=LoraConfig(2, also_trains=("head",)), frozen=("blocks/ffn", "ray_embedding"))
    trained = part.trained(PARAMS, seed=0)
    assert trained.keys() == {"blocks", "head", "ray_embedding"}
    assert {(path[0], path[-1]) for path in flatten_dict(trained["blocks"])} == {
        (module, factor) for module in ("self_attn", "cross_attn") for factor in adapters.FACTORS
    }


@pytest.mark.parametrize(
    ("frozen", "message"), [(("control",), "no 'control'; name one of"), (tuple(PARAMS), "nothing")]
)
def test_a_wrong_choice_of_modules_is_refused(frozen, message):
    with pytest.raises(InputError, match=f"config.frozen: .*{message}"):
        partition(frozen=frozen)


@pytest.mark.slow
def test_a_client_keeps_a_change_that_is_smaller_than_a_step_of_bfloat16(train, tmp_path, monkeypatch):
    """The rate, rank and updates are those of `paper_lora`'s stage 4."""
    monkeypatch.setattr("wc_jax.parallel.devices.cpu_has_bfloat16", lambda: True)
    monkeypatch.chdir(tmp_path)
    autoencoder = bundle.load(bundle.DEFAULT).autoencoder
    sizes = SMALL_MINI | {"dtype": "bfloat16", "layers": 1, "dim": 192, "ffn_dim": 768}
    spec = dataclasses.replace(
        small_spec(2, SHIPPED_CLOCK, generator=sizes), latent_shape=autoencoder.config.latent_shape
    )
    bundle.save(tmp_path / "parent", bundle.Bundle(spec, random_params(spec), autoencoder))
    recipe = load_config(4, "paper_lora")
    steps = recipe.generator_updates
    settings = {f"optimizer.{key}": getattr(recipe.optimizer, key) for key in ("lr", "b1", "b2", "warmup_steps")}
    settings |= {"lora.rank": recipe.lora.rank, "optimizer.muon_lr": 0.0, "optimizer.decay_share": 0.0, "steps": steps}
    settings |= {"batch_size": 4, "accumulate": 1, "validate_every": 0, "sample_every": 0, "keep_steps": "(10,)"}
    train(2, "run", "mini", data="synthetic", init="parent", **settings)

    monkeypatch.chdir(tmp_path / "run")  # From here, the parent is not where it was named.
    main(["convert", ".", "--step", "10", "--out", "../early"])

    def served(name):
        layer = wc_jax.load(tmp_path / name).generator_weights.generator["blocks"].layers[0]
        return np.float32(layer["ffn"]["out"]["kernel"]).ravel()

    def learnt(step):
        factors = runs.checkpoint(tmp_path / "run", step)["params"]["blocks"]["ffn"]["out"]
        return (factors["lora_down"] @ factors["lora_up"]).ravel()

    def kept(weights, change):
        return (weights - served("parent")) @ change / (change @ change)

    assert kept(served("run/model"), learnt(steps)) == pytest.approx(1, abs=0.01)
    # After ten updates the change is so small that a merge into the rounded weights would lose most of it.
    assert kept(np.float32((served("parent") + learnt(10)).astype(jnp.bfloat16)), learnt(10)) < 0.5
    assert kept(served("early"), learnt(10)) == pytest.approx(1, abs=0.03)
