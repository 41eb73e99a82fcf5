"""The optimizer, the EMA and the training state of one model."""

import dataclasses
import functools

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from wc_jax.arrays import Params
from wc_jax.parallel.products import mixed_product, types
from wc_jax.training.config import EmaConfig, OptimizerConfig, RunConfig, StageConfig

_BACKBONE = "backbone"
_MATRICES = "matrices"
_NEWTON_SCHULZ_STEPS = 5


def _orthogonalised(x: jax.Array, coefficients: jax.Array) -> jax.Array:
    """Applies Muon's Newton-Schulz iteration to normalised matrices [..., m, n], with a CPU's bfloat16 products."""
    if x.shape[-2] > x.shape[-1]:
        return _orthogonalised(x.mT, coefficients).mT
    a, b, c = coefficients

    def iterate(_: int, x: jax.Array) -> jax.Array:
        gram = mixed_product(x, x, transpose_b=True)
        return a * x + mixed_product(b * gram + c * mixed_product(gram, gram), x)

    return jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, iterate, x)


def _muon(dtype: str) -> optax.GradientTransformation:
    """Returns optax's Muon for matrices or stacks of them. Where a CPU multiplies in bfloat16, its iteration does."""

    def last_axes(params: Params) -> PyTree:
        return jax.tree.map(lambda x: optax.contrib.MuonDimensionNumbers(x.ndim - 2, x.ndim - 1), params)

    with_steps = functools.partial(optax.contrib.scale_by_muon, beta=0.9, weight_dimension_numbers=last_axes)
    muon = with_steps(ns_steps=_NEWTON_SCHULZ_STEPS)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        if not types(dtype).is_mixed:
            return muon.update(grads, state, params)
        momentum, after = with_steps(ns_steps=0).update(grads, state, params)
        return jax.tree.map(lambda x: _orthogonalised(x, state.ns_coeffs), momentum), after

    return optax.GradientTransformation(muon.init, update)


def make_optimizer(config: OptimizerConfig, updates: int, dtype: str = "float32") -> optax.GradientTransformation:
    """Returns the optimizer for a run of `updates` updates: gradient clipping, then AdamW or Muon by group.

    `dtype` is that of the model's products. The optimizer's state does not depend on it.
    """
    module_lrs = {name: lr or config.lr for name, lr in dataclasses.asdict(config.module_lrs).items()}
    if not config.module_lrs.priors:  # A group has a place in each checkpoint, and those of format 1 have none for it.
        del module_lrs["priors"]

    def group(path: tuple) -> str:
        return path[0].key if path[0].key in module_lrs else _BACKBONE

    def rule(path: tuple) -> str:
        is_matrix = path[0].key in config.muon_modules and path[-1].key == "kernel" and path[1].key != "control_adaln"
        return _MATRICES if config.muon_lr and is_matrix else group(path)

    def descend(direction: optax.GradientTransformation, lr: float) -> optax.GradientTransformation:
        ramp = max(config.warmup_steps, 1)
        warmup = optax.linear_schedule(lr / ramp, lr, ramp - 1) if ramp > 1 else optax.constant_schedule(lr)
        decay_steps = config.decay_share * updates
        cooldown = optax.linear_schedule(lr, 0.0, decay_steps, transition_begin=updates - decay_steps)

        def rate(count: jax.Array) -> jax.Array:
            return jnp.minimum(warmup(count), cooldown(count))

        decay = optax.add_decayed_weights(config.weight_decay)
        return optax.chain(direction, decay, optax.scale_by_learning_rate(rate))

    # Without momentum, Adam is RMSProp with bias correction, which stores one copy of the weights less.
    rms = optax.scale_by_rms(config.b2, eps_in_sqrt=False, bias_correction=True)
    adam = optax.scale_by_adam(config.b1, config.b2) if config.b1 else rms
    rates = {_BACKBONE: config.lr, **module_lrs}
    steps = {name: descend(adam, lr) for name, lr in rates.items()} | {_MATRICES: descend(_muon(dtype), config.muon_lr)}

    clip = optax.clip_by_global_norm(1.0)
    if config.clip == "per_group":
        clip = optax.partition(dict.fromkeys(rates, clip), lambda p: jax.tree.map_with_path(lambda k, _: group(k), p))
    return optax.chain(clip, optax.partition(steps, lambda p: jax.tree.map_with_path(lambda k, _: rule(k), p)))


def run_optimizer(config: RunConfig) -> optax.GradientTransformation:
    """Returns the optimizer of a run that trains one model."""
    dtype = config.model.generator.dtype if isinstance(config, StageConfig) else "float32"
    return make_optimizer(config.optimizer, config.steps, dtype)


class TrainState(flax.struct.PyTreeNode):
    """The weights of a model that is being trained, with its optimizer state and its EMA."""

    params: Params
    opt_state: optax.OptState
    ema: Params | None  # The exponential moving average of the weights, if one is kept.

    @classmethod
    def create(
        cls, params: Params, optimizer: optax.GradientTransformation, ema: EmaConfig | None = None
    ) -> "TrainState":
        """Returns the state at step 0. It has an EMA only if `ema` is given and has a decay."""
        # A copy, because a donated state cannot hold one buffer twice.
        return cls(params, optimizer.init(params), jax.tree.map(jnp.copy, params) if ema and ema.decay else None)

    @property
    def eval_params(self) -> Params:
        """The weights that are validated and exported."""
        return self.params if self.ema is None else self.ema


def initial_state(config: RunConfig, params: Params) -> TrainState:
    """Returns the state at step 0 of a run that trains one model."""
    return TrainState.create(params, run_optimizer(config), config.ema)


def ema_rate(config: EmaConfig, step: jax.Array) -> jax.Array:
    """Returns the fraction by which the EMA moves towards the weights after the update of `step`."""
    return jnp.where(step < config.start, 1.0, 1 - config.decay)


def if_finite(grad_norm: jax.Array, updated: TrainState, before: TrainState) -> TrainState:
    """Returns the `updated` state, or the one `before` if the gradient was not finite."""
    return optax.tree.where(jnp.isfinite(grad_norm), updated, before)
