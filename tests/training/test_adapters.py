import dataclasses

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests.paper import load_config
from tests.small import assert_close, first_window, normal, random_params, small_spec
from wc_jax.client.conditions import bind
from wc_jax.errors import InputError
from wc_jax.training import adapters
from wc_jax.training.config import LoraConfig
from wc_jax.training.merging import merged

SPEC = small_spec(2, generator={"text_dim": 8, "text_len": 40, "layers": 1})
PARAMS = random_params(SPEC)


def partition(parent=PARAMS, **settings):
    return adapters.Partition.of(dataclasses.replace(load_config(2, "tiny"), **settings), PARAMS, parent)


def test_adapters_change_nothing_at_first_and_merge_without_a_change():
    batch = first_window(5)

    @jax.jit
    def flow(params):
        return bind(SPEC, params, normal(1, 3, 8), batch).bidirectional(batch.frames.latents, np.full((1, 5), 500.0))

    part = partition(lora=LoraConfig(rank=2))
    fresh = part.trained(PARAMS, seed=0)
    assert_close(flow(adapters.joined(part.base(PARAMS), fresh)), flow(PARAMS), 1e-6)
    adapted = adapters.joined(part.base(PARAMS), jax.tree.map(lambda x: 0.1 * normal(*x.shape), fresh))
    assert np.abs(flow(adapted) - flow(PARAMS)).mean() > 0.01
    assert_close(flow(jax.tree.map(np.asarray, merged(*adapters.separated(adapted)))), flow(adapted))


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
