import jax
import numpy as np

from tests.counter_strike import small_vae
from tests.small import normal
from wc_jax.client.decoding import Decoder
from wc_jax.parallel.mesh import client_mesh


def test_clients_that_take_turns_on_their_devices_get_the_frames_of_their_own_latents():
    vae = small_vae((32, 32))
    latents = normal(4, 2, 2, 2, 48)
    mesh = client_mesh(2)
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    decoder = Decoder(jax.device_put(vae.narrowed(), everywhere), mesh, clients=4)
    with jax.transfer_guard_device_to_device("disallow"):
        got = [decoder.fetch(decoder.dispatch(part)) for part in np.split(latents, 2, 1)]
    assert len(decoder.states) == 2
    assert np.abs(np.concatenate(got, 1).astype(int) - np.asarray(vae.decode(latents)[0])).mean() < 1
