import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.parity.cases import arrays, cases
from tests.toys import only_latents, toy_model
from wc_jax.client.denoising import denoise
from wc_jax.client.rollout import roll_out
from wc_jax.client.window import Noise
from wc_jax.diffusion import samplers, unipc
from wc_jax.diffusion.schedule import Schedule
from wc_jax.errors import InputError
from wc_jax.game import COUNTER_STRIKE
from wc_jax.models import presets
from wc_jax.models.conditioning import RayEmbedding
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.generator import Generator
from wc_jax.models.inputs import Conditions
from wc_jax.models.spec import ModelSpec
from wc_jax.weights.torch_names import export, import_generator
from wc_jax.world import geometry
from wc_jax.world.controls import ObserverSignals
from wc_jax.world.table import by_latent_frame

SIGNALS = "flash_flag", "flash_valid", "scope_on", "scope_level", "scope_valid"


def model(case):
    c = case.config
    config = GeneratorConfig(
        dim=c.dim,
        heads=c.num_heads,
        ffn_dim=c.ffn_dim,
        layers=c.num_layers,
        freq_dim=c.freq_dim,
        eps=c.eps,
        text_len=c.text_len,
        text_dim=c.text_dim,
        control_hidden=c.control_hidden or 0,
        adaln_rank=c.adaln_rank or 0,
        signal_hidden=c.signal_hidden or 0,
        ray_hidden=c.dim * c.ray_embedding,
        injector_hidden=0 if c.injector_block is None else c.injector_hidden,
        injector_block=c.injector_block or 0,
        field_downsample=c.field_downsample,
        dtype="float32",
    )
    spec = ModelSpec(generator=config, stage=4, game=COUNTER_STRIKE, latent_shape=(2, 2, c.in_dim))
    return config, arrays(import_generator(case.weights(), spec.param_shapes(), config.patch, case.path))


def rays(case, grid):
    inputs = (case[f"in_ray_{name}"] for name in ("frame_c2w", "frame_tans", "anchor_c2w"))
    return jax.vmap(functools.partial(geometry.plucker_rays, grid=grid, unit=presets.PAPER.conditioning.ray_unit))(
        *inputs
    )


def conditions(case):
    def folded(name):
        return np.stack([by_latent_frame(rows, 4) for rows in case[name]]) if name in case else None

    height, width = case["in_latents" if "in_latents" in case else "in_noise"].shape[-2:]
    return Conditions(
        buttons=folded("in_buttons"),
        turns=folded("in_view_deltas"),
        weapon=folded("in_weapon"),
        signals=ObserverSignals(*(case[f"in_obs_{name}"] for name in SIGNALS)) if "in_obs_scope_on" in case else None,
        rays=rays(case, (height // 2, width // 2)) if "in_ray_frame_c2w" in case else None,
        field=case.latents("in_field") if "in_field" in case else None,
        prompt=case["in_prompt_embeds"],
    )


def run(case, function):
    """Calls `function` under jit, with a way to bind the case's generator and with its conditions."""
    config, params = model(case)
    bind = functools.partial(Generator.bind, config, len(COUNTER_STRIKE.weapons))
    return jax.jit(lambda params, given: function(functools.partial(bind, params), given))(params, conditions(case))


@cases("generator_backbone", "generator_bidirectional")
def test_bidirectional(case):
    x = case.latents("in_latents")
    t = case["in_timestep"]
    case.check_latents("out_flow", run(case, lambda bind, given: bind(given).bidirectional(x, t)))


@cases("generator_teacher_forced")
def test_teacher_forced(case):
    inputs = case.latents("in_context"), case["in_context_timestep"], case.latents("in_latents"), case["in_timestep"]
    flow = run(
        case, lambda bind, given: bind(given, field_on_context=case.config.field_on_context).teacher_forced(*inputs)
    )
    case.check_latents("out_flow", flow)


@cases("generator_cached")
def test_cached(case):
    def flow(bind, given):
        cache = bind(given).prefill(case.latents("in_context"), case["in_context_timestep"])
        return bind(given).cached(cache, case.latents("in_latents"), case["in_timestep"])

    case.check_latents("out_flow", run(case, flow))


def step_noise(case):
    return jnp.concatenate([case.latents("in_noise")[None], case.latents("in_renoise")]).swapaxes(0, 1)


@cases("generator_block")
def test_block(case):
    schedule = Schedule(round_timesteps=case.config.round_timesteps)

    def block(bind, given):
        context = case.latents("in_context"), case.latents("in_context_noise")
        cache = bind(given).prefill(*samplers.as_context(schedule, *context, case.config.context_noise))

        def retest(_):
            return bind(given.replace(field=given.field.at[:, -4:].set(case.latents("in_field_retest"))))

        solve = functools.partial(samplers.sample_distilled, schedule)
        return denoise(bind(given), cache, solve, step_noise(case), retest if "in_field_retest" in case else None)[0]

    case.check_latents("out_x0", run(case, block))


@cases("generator_rollout")
def test_rollout(case):
    schedule = Schedule(round_timesteps=case.config.round_timesteps)
    level = case.config.context_noise
    first = case.latents("in_first_frame")
    noise = case.latents("in_context_noise")

    steps = step_noise(case)

    def draw(rule, number):
        return Noise(
            jax.lax.dynamic_slice_in_dim(steps, 4 * number, 4, 2), noise[:, :1], None, noise[:, 1:][:, : rule.room]
        )

    def rollout(bind, given):
        solve = functools.partial(samplers.sample_distilled, schedule)
        batch = only_latents(first.repeat(noise.shape[1], 1))
        model = toy_model(schedule, level)
        return roll_out(model, lambda *_, anchor: bind(given), solve, batch, draw, opening_blocks=99).latents

    case.check_latents("out_latents", run(case, rollout))


@cases("generator_rays")
def test_rays(case):
    dim = case.config.dim
    plucker = rays(case, tuple(case.config.grid))
    case.check("out_plucker", jax.lax.collapse(plucker, 2, 4))
    module = RayEmbedding(GeneratorConfig(dim=2 * dim, heads=1, ray_hidden=dim, dtype="float32"))
    object.__setattr__(module.config, "dim", dim)  # An odd width is fine here, though no transformer could have it.
    given = Conditions(*[None] * 4, rays=plucker, field=None)
    expected = {"ray_embedding": jax.eval_shape(module.init, jax.random.key(0), given)["params"]}
    params = arrays(import_generator(case.weights(), expected, 2, case.path))["ray_embedding"]
    case.check("out_ray_embedding", jax.lax.collapse(module.apply({"params": params}, given), 1, 4))


@cases("generator_schedule")
def test_schedule(case):
    schedule = Schedule(case.config.shift, tuple(case.config.steps))
    t = case["in_timestep"]
    case.check("out_sigmas", schedule.sigmas)
    case.check("out_timesteps", schedule.timesteps)
    case.check("out_step_timesteps", schedule.step_timesteps)
    case.check("out_step_timesteps_bf16", Schedule(round_timesteps=True).model_timestep(schedule.step_timesteps))
    case.check("out_index", schedule.index(t))
    case.check("out_noised", schedule.add_noise(case["in_clean"], case["in_noise"], t))
    case.check("out_x0", schedule.predict_x0(case["out_noised"], case["in_flow"], t))


@cases("generator_unipc")
def test_unipc(case):
    schedule = Schedule(case.config.shift)
    steps = case.config.steps
    sigmas, timesteps = unipc.sigmas_and_timesteps(schedule, steps)
    case.check("out_sigmas", sigmas)
    case.check("out_timesteps", timesteps)

    def flow(x, t):
        return jnp.asarray(case["in_flows"])[jnp.argmax(t == timesteps)]

    case.check("out_samples", unipc.solve(flow, schedule, case["in_sample"], steps))


def test_paper_size_has_the_released_tensors():
    spec = ModelSpec(**vars(presets.PAPER), stage=4, game=COUNTER_STRIKE, latent_shape=(24, 42, 48))
    params = spec.param_shapes()
    named = export(params, spec.generator.patch)
    assert sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params)) == 5_098_162_792
    assert sum(math.prod(leaf.shape) for leaf in named.values()) == 5_098_162_792
    assert len(named) == 946
    assert named["patch_embedding.weight"].shape == (3072, 48, 1, 2, 2)
    assert named["blocks.29.control_adaln.3.weight"].shape == (18432, 128)
    assert named["controls.net.0.weight"].shape == (900,)


@cases("generator_cached")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.1.ffn.0.bias": None}, "blocks.1.ffn.0.bias is missing"),
        ({"blocks.1.extra": np.zeros(1)}, "blocks.1.extra is unexpected"),
        ({"head.head.bias": np.zeros(1)}, r"head.head.bias has shape \[1\]"),
    ],
    ids=["missing", "extra", "misshapen"],
)
def test_the_importer_is_strict(case, change, message):
    _, params = model(case)
    found = {name: value for name, value in (case.weights() | change).items() if value is not None}
    with pytest.raises(InputError, match=message):
        import_generator(found, params, 2, "file")
