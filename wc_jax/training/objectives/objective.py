"""What stages 1 to 3 and the state model minimise: a loss of one model, with its random draws as an argument."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from wc_jax.arrays import Params
from wc_jax.parallel.mesh import BATCH, constrain
from wc_jax.parallel.pod import Pod
from wc_jax.training.config import RunConfig
from wc_jax.training.feeding.batches import Batches, Metrics, mean_over_microbatches, validation_key
from wc_jax.training.parameters.adapters import joined


class Objective(NamedTuple):
    """A loss and the function that draws its noise, from which come a run's gradients and its validation loss."""

    draw: Callable[[jax.Array, PyTree], PyTree]  # Maps a key and a batch to the random draws, each [B, ...].
    loss: Callable[[Params, PyTree, PyTree], tuple[jax.Array, Metrics]]  # Takes the weights, a batch and its draws.

    def gradients(
        self, config: RunConfig, params: Params, batch: PyTree, step: jax.Array, base: Params | None = None
    ) -> tuple[Metrics, Params]:
        """Returns the loss of `batch` with its parts, and its gradient. The noise depends on the seed and `step`.

        `base` has the frozen weights that `params` lacks.
        """

        def loss_of(params: Params, *inputs: PyTree) -> tuple[jax.Array, Metrics]:
            return self.loss(joined(base or {}, params), *inputs)

        sampled = constrain(self.draw(jax.random.fold_in(jax.random.key(config.seed), step), batch), BATCH)
        gradient = functools.partial(jax.value_and_grad(loss_of, has_aux=True), params)
        (loss, parts), grads = mean_over_microbatches(gradient, config.accumulate, batch, sampled)
        return {"loss": loss, **parts}, grads

    def validator(self, config: RunConfig, pod: Pod, held_out: Batches) -> Callable[[Params], Metrics]:
        """Returns a function from weights to `val_loss`, which is this loss on the `held_out` batches."""

        @pod.jit
        def validation_loss(params: Params, batch: PyTree, number: jax.Array) -> jax.Array:
            sampled = constrain(self.draw(validation_key(number), batch), BATCH)
            return mean_over_microbatches(functools.partial(self.loss, params), config.accumulate, batch, sampled)[0]

        def validate(params: Params) -> Metrics:
            losses = [validation_loss(params, held_out[number], number) for number in range(config.val_batches)]
            return {"val_loss": np.mean(pod.fetch(losses))}

        return validate
