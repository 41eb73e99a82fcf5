import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from tests import jobs
from tests.parity.cases import cases, player_table
from tests.toys import only_latents, toy_model, unconditioned
from wc_jax.diffusion.schedule import Schedule
from wc_jax.game import COUNTER_STRIKE as GAME
from wc_jax.models.generator import block_index
from wc_jax.models.kv_cache import KVCache
from wc_jax.training.config import DistillConfig, EmaConfig, FlowConfig, ModuleRates, OptimizerConfig
from wc_jax.training.objectives import distill, losses, self_forcing
from wc_jax.training.objectives.foreground import foreground_weight, view_angles
from wc_jax.training.objectives.objective import Objective
from wc_jax.world import geometry

CONTEXT_LEVELS = (16.0, 32.0)


def schedule_of(case):
    return Schedule(round_timesteps=case.config.round_timestep)


def score_timestep(case):
    return losses.score_timestep(Schedule().shift, case["in_score_draw"])


@cases("train_timesteps")
def test_timesteps(case):
    schedule = Schedule(round_timesteps=True)
    t = schedule.timesteps[case["in_index"]]
    score = losses.score_timestep(schedule.shift, case["in_score_draw"])
    case.check("out_timestep", t)
    case.check("out_weight", schedule.weight(t))
    case.check("out_rounded_timestep", schedule.model_timestep(t))
    case.check("out_rounded_index", schedule.index(schedule.model_timestep(t)))
    case.check("out_rounded_weight", schedule.weight(schedule.model_timestep(t)))
    case.check("out_score_timestep", score)
    case.check("out_score_index", schedule.index(score))
    case.check("out_context_indices", losses.indices_between(schedule, CONTEXT_LEVELS))
    case.check("out_denoising_timesteps", schedule.step_timesteps)


@cases("train_foreground_angles")
def test_foreground_angles(case):
    turns = case["in_turns"].swapaxes(0, 1)  # Each sample is a player.
    valid = case["in_valid"].swapaxes(0, 1)
    states = np.zeros((*valid.shape[:2], 6))
    states[0, :, 3:5] = case["in_initial"]
    yaw, pitch = view_angles(GAME, player_table(states, turns, valid, np.zeros(valid.shape[:2])))
    case.check("out_yaw", yaw.T)
    case.check("out_pitch", pitch.T)


@cases("train_foreground_weight")
def test_foreground_weight(case):
    def weight(xyz, slot, yaw, pitch, visible):
        cameras = geometry.camera(xyz[:, slot], yaw, pitch, GAME.eye_height)
        return foreground_weight(GAME, cameras, xyz, visible > 0.5, grid=tuple(case.config.grid), gain=2.0)

    inputs = (case[f"in_{name}"] for name in ("xyz", "client_slot", "yaw", "pitch", "visible"))
    case.check("out_alpha", jax.jit(jax.vmap(weight))(*inputs))


@cases("train_memory_weight")
def test_memory_weight(case):
    case.check("out_weight", losses.memory_weight(case["in_memory_mask"], patch=2), rows=np.s_[:, -4:])


@cases("train_flow_loss")
def test_flow_loss(case):
    schedule = schedule_of(case)
    pinned = case.config.pinned_frames
    clean = case.latents("in_clean")
    noise = case.latents("in_noise")
    x, t = losses.noise_window(schedule, clean, noise, case["in_index"], pinned=pinned)
    weight = losses.flow_weight(
        schedule.weight(t).at[:, :pinned].set(0), case.get("in_alpha", np.ones(clean.shape[:-1]))
    )
    if case.config.memory_window:
        weight *= losses.target_weight(case["in_memory_mask"], 2, clean.shape[1])
    loss, grad = jax.value_and_grad(losses.flow_loss)(case.latents("in_prediction"), noise - clean, weight)
    case.check("out_timestep", t)
    case.check_latents("out_noisy", x)
    case.check("out_weight", weight)
    case.check("out_loss", loss)
    case.check_latents("out_grad", grad)


@cases("train_flow_loss", context_noise=True)
def test_context_noise(case):
    inputs = case.latents("in_clean"), case.latents("in_context_noise"), case["in_context_index"]
    context, t = losses.noise_window(schedule_of(case), *inputs, pinned=0)
    case.check_latents("out_context", context)
    case.check("out_context_timestep", t)


@cases("train_dmd_loss")
def test_dmd_loss(case):
    schedule = schedule_of(case)
    sample = jnp.asarray(case.latents("in_sample"))
    scores = (lambda x, t: case.latents("in_teacher_flow")), (lambda x, t: case.latents("in_critic_flow"))
    draws = case.latents("in_noise"), score_timestep(case)
    noised = losses.noise_sample(schedule, sample, *draws)
    loss, grad = jax.value_and_grad(losses.dmd_loss, argnums=3)(schedule, *scores, sample, *draws)
    case.check("out_timestep", noised.timestep)
    case.check_latents("out_noisy", noised.latents)
    case.check_latents("out_direction", losses.dmd_gradient(schedule, *scores, sample, noised))
    case.check("out_loss", loss)
    case.check_latents("out_grad", grad)


@cases("train_critic_loss")
def test_critic_loss(case):
    def loss_of(flow):
        inputs = jnp.asarray(case.latents("in_sample")), case.latents("in_noise"), score_timestep(case)
        return losses.critic_loss(schedule_of(case), lambda x, t: flow, *inputs)

    loss, grad = jax.value_and_grad(loss_of)(case.latents("in_critic_flow"))
    case.check("out_loss", loss)
    case.check_latents("out_grad", grad)


def tree(case, prefix, names, index=...):
    return unflatten_dict({name: jnp.asarray(case[f"{prefix}.{name}"][index]) for name in names}, sep=".")


def check_steps(case, prefix, trees, skip=()):
    for name in flatten_dict(trees[0], sep="."):
        if not name.startswith(skip):
            case.check(f"{prefix}.{name}", np.squeeze([flatten_dict(t, sep=".")[name] for t in trees]))


@cases("train_optimizer")
def test_optimizer(case):
    c = case.config
    rates = ModuleRates(**{name: lr for name, lr in c.module_lrs.items() if name != "visibility_probe"})
    settings = {"optimizer": OptimizerConfig(c.lr, rates, clip=c.clip), "ema": EmaConfig(c.ema_decay, c.ema_start_step)}
    config = FlowConfig(stage=2, data="", steps=c.steps, batch_size=1, frames=5, **settings)
    # The probe is not built here. Its gradient counts in a global norm, and forms a group of its own otherwise.
    names = [name for name in c.parameters if c.clip == "global" or not name.startswith("visibility_probe")]

    def loss(params, step, _):
        return optax.tree.vdot(params, jax.tree.map(lambda g: g[step[0]], tree(case, "in_grad", names))), {}

    run = jobs.minimise(
        config, Objective(lambda *_: None, loss), tree(case, "in_param", names), lambda s: np.full(1, s)
    )
    check_steps(case, "out_param", [state.params for state in run.states], skip="visibility_probe")
    check_steps(case, "out_ema", [run.states[-1].ema], skip="visibility_probe")
    case.check("out_grad_norm", [optax.tree.norm(tree(case, "in_grad", c.parameters, s)) for s in range(c.steps)])


@cases("train_distill_updates")
def test_distill_updates(case, monkeypatch):
    """The real loop, with losses whose gradients are the case's."""
    c = case.config
    config = DistillConfig(
        stage=4,
        data="",
        steps=c.steps,
        batch_size=4,
        frames=5,
        optimizer=OptimizerConfig(c.generator_lr),
        critic_optimizer=OptimizerConfig(c.critic_lr),
        generator_every=c.generator_every,
        ema=EmaConfig(c.ema_decay, c.ema_start_step),
        model=toy_model(Schedule(), 0),
    )
    names = {"generator": c.generator_parameters, "critic": c.critic_parameters}

    def role(model):
        def bind(params, batch, *_, anchor=0):
            grads = jax.tree.map(lambda g: g[batch.step[0]], tree(case, f"in_{model}_grad", names[model]))
            return Linear(optax.tree.vdot(params, grads))

        return lambda params: functools.partial(bind, params)

    monkeypatch.setattr(self_forcing.GrowingCache, "roll_out", lambda *_: None)
    monkeypatch.setattr(self_forcing.GrowingCache, "sample", lambda self, student, _: student(self.batch).bidirectional)
    monkeypatch.setattr(self_forcing.GrowingCache, "fixed_sample", lambda *_: None)
    monkeypatch.setattr(losses, "dmd_loss", lambda schedule, teacher, critic, sample, *_: sample)
    monkeypatch.setattr(losses, "critic_loss", lambda schedule, critic, *_: critic)

    params = [tree(case, f"in_{model}_param", names[model]) for model in names]
    distillation = distill.Distillation(config, role("generator"), role("critic"), role("critic"))
    run = jobs.distil(distillation, *params, lambda step: Numbered(np.full(4, step), Latents(np.zeros((4, 5, 1)))), 4)
    states = run.states
    check_steps(case, "out_generator_param", [state.student.params for state in states])
    check_steps(case, "out_critic_param", [state.critic.params for state in states])
    check_steps(case, "out_ema", [states[-1].student.ema])


Linear = collections.namedtuple("Linear", "bidirectional")
Numbered = collections.namedtuple("Numbered", "step frames")
Latents = collections.namedtuple("Latents", "latents")


@dataclasses.dataclass
class Toy:
    """The two-layer attention model of the `train_rollout` cases."""

    w: dict
    position: jax.Array
    field: jax.Array
    signal: jax.Array | None

    def run(self, x, t, start, mask, past=None, conditioned=True):
        w = self.w
        frames = start + jnp.arange(x.shape[1])
        h = jax.lax.collapse(x, 2, 4) @ w["in"] + (t[..., None] / 1000 * w["time"] + self.position[frames])[:, :, None]
        if self.signal is not None and conditioned:
            h = h + self.signal[:, frames, None]
        own = []
        for layer in range(2):
            q, *kv = (h @ w[name][layer] for name in "qkv")
            own.append(jnp.stack(kv))
            k, v = own[-1] if past is None else jnp.concatenate([past[layer], own[-1]], 2)
            logits = jnp.where(
                mask[:, None, :, None], jnp.einsum("bfsd,bgtd->bfsgt", q, k) / np.sqrt(h.shape[-1]), -1e30
            )
            h = h + jnp.einsum("bfsgt,bgtd->bfsd", jax.nn.softmax(logits, (3, 4)), v)
            h = h + jnp.tanh(h @ w["mlp"][layer])
            if layer == 0 and conditioned:
                h = h + self.field[:, frames, None]
        return (h @ w["out"]).reshape(x.shape), jnp.stack(own)

    def prefill(self, x, t, spare=0, conditioned=True):
        blocks = block_index(x.shape[1], 4)
        layers = self.run(x, t, 0, blocks <= blocks[:, None], conditioned=conditioned)[1]
        return KVCache(jnp.pad(layers, [(0, spare * (axis == 3)) for axis in range(6)]), jnp.array(x.shape[1]))

    def after(self, cache, x, t):
        layers = cache.layers
        length = cache.length
        return self.run(x, t, length, jnp.append(jnp.arange(layers.shape[3]) < length, np.ones(4, bool))[None], layers)

    def cached(self, cache, x, t):
        return self.after(cache, x, t)[0]

    def write(self, cache, x, t):
        return KVCache(cache.appended(self.after(cache, x, t)[1]), cache.length + 4)

    def teacher_forced(self, context, context_t, x, t):
        blocks = block_index(x.shape[1], 4)
        past = self.prefill(context, context_t, conditioned=self.signal is None).layers
        return self.run(x, t, 0, np.concatenate([blocks < blocks[:, None], blocks == blocks[:, None]], 1), past)[0]


@cases("train_rollout")
def test_self_forcing(case):
    schedule = schedule_of(case)
    level = case.config.context_label
    weights = {name: jnp.asarray(case[f"in_w_{name}"]) for name in ("in", "time", "q", "k", "v", "mlp", "out")}
    given = jax.tree.map(jnp.asarray, (case["in_position"], case["in_field"], case.get("in_signal")))
    cotangent = case.latents("in_cotangent")
    step_noise = jnp.asarray(case.latents("in_step_noise"))
    noises = (case.latents("in_write_noise"), case.latents("in_context_noise")) if level else (step_noise[0], cotangent)
    draws = self_forcing.Noise(
        jnp.array([case.config.exit_step]), cotangent, None, None, step_noise.swapaxes(0, 1), *noises
    )
    batch = only_latents(case.latents("in_first_frame").repeat(cotangent.shape[1], 1))
    forcing = self_forcing.GrowingCache(toy_model(schedule, level), batch, jax.tree.map(jnp.asarray, draws))
    toy = unconditioned(lambda weights: Toy(weights, *given))
    generated, inputs = done = forcing.roll_out(toy(weights))

    def objective(weights):
        sample = forcing.sample(toy(weights), done)
        return (sample * cotangent)[:, 1:].sum(), sample

    grads, sample = jax.jit(jax.grad(objective, has_aux=True))(weights)
    case.check_latents("out_rollout", generated)
    case.check_latents("out_exit_input", inputs)
    case.check_latents("out_sample", sample)
    for name, grad in grads.items():
        case.check(f"out_grad_w_{name}", grad)
