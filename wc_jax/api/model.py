"""A loaded model, which starts sessions."""

import dataclasses
import functools
import os
import typing
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from wc_jax.api.arguments import require_choice, require_integer
from wc_jax.api.memory import Needs
from wc_jax.api.session import Session
from wc_jax.api.starts import Start, first_frame, random_starts, recorded_starts, require_on_map
from wc_jax.arrays import Params, tree_bytes
from wc_jax.client.client import Client, Weights
from wc_jax.client.decoding import Decoder
from wc_jax.client.mesh_driver import MeshDriver
from wc_jax.client.replay import Replay
from wc_jax.client.scene import MemoryRule
from wc_jax.data import published
from wc_jax.data.recordings import Recordings
from wc_jax.data.rounds import Round
from wc_jax.errors import InputError
from wc_jax.game import MAX_CLIENTS, Game
from wc_jax.game.clock import Clock
from wc_jax.models import serving
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.conditions import FieldMode, bind
from wc_jax.models.generator import Generator
from wc_jax.models.inputs import without_padding
from wc_jax.models.quantized import Format
from wc_jax.models.spec import ModelSpec
from wc_jax.models.state.spec import TrackingMode
from wc_jax.parallel import devices, hosts
from wc_jax.parallel.mesh import client_mesh
from wc_jax.weights import hub, shipped, state_bundle
from wc_jax.weights.bundle import Bundle
from wc_jax.weights.state_bundle import StateBundle
from wc_jax.world.frames import Window
from wc_jax.world.retrieval import Rule

States = Literal["predicted", "recorded"]
"""Whether clients find their own positions, which is the closed loop, or are given the recorded ones."""

SceneMode = MemoryRule | Literal["off"]
"""Whether clients retrieve each other's blocks, and by which rule."""

MAX_SEED = 2**31 - 1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WorldModel:
    """A generator with its autoencoder and its state model. `load` makes one.

    Attributes:
        bundle: The generator's `spec` and `params`, and its `autoencoder`.
        name: What it was loaded as.
        state_model_name: The state bundle that clients use, if it is not the shipped one.
        autoencoder_name: The autoencoder that replaces the bundle's own, if one does.
        few_steps: Whether it is a stage-3 model that is sampled as if it were distilled.
        eight_bits: The format in which clients multiply by the large matrices, if it has eight bits.
        chips: The devices over which each client's generator is split.
        tracking: How clients in the closed loop keep their positions.
    """

    bundle: Bundle
    _: dataclasses.KW_ONLY
    name: str = "doom"
    state_model_name: str | None = None
    autoencoder_name: str | None = None
    few_steps: bool = False
    eight_bits: Format | None = None
    chips: int = 1
    tracking: TrackingMode = "auto"
    _on_mesh: dict = dataclasses.field(default_factory=dict, init=False)

    def __getstate__(self) -> dict:
        """Leaves out the copies of the weights that are on the devices."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)} | {"_on_mesh": {}}

    def __repr__(self) -> str:
        height, width = self.frame_size
        sampler = f"stage {self.spec.stage}, {self.spec.denoising_steps} denoising step(s)"
        return f"WorldModel({self.name!r}: {self.game.name}, {width} x {height} at {self.game.fps:g} fps, {sampler})"

    @property
    def spec(self) -> ModelSpec:
        """The generator's sizes and settings."""
        return self.bundle.spec

    @property
    def game(self) -> Game:
        """The game that the model has learnt, with its `buttons`, `teams`, `maps` and `fps`."""
        return self.bundle.spec.game

    @property
    def clock(self) -> Clock:
        """How the model divides time, with a step's `block_frames` and `block_seconds`."""
        return self.bundle.spec.clock

    @property
    def frame_size(self) -> tuple[int, int]:
        """The height and the width of a video frame."""
        return self.bundle.autoencoder.config.size

    @functools.cached_property
    def autoencoder(self) -> Autoencoder:
        """The autoencoder, with its weights on the default device."""
        return self.bundle.autoencoder.on_device()

    @functools.cached_property
    def state_model(self) -> StateBundle:
        """The state model and the depth head. They are read when they are first needed."""
        return state_bundle.load(self._state_name, self.bundle)

    @property
    def has_state_model(self) -> bool:
        """Whether it has a state bundle of its own, was given one, or suits the shipped one."""
        try:
            return bool(self.state_model)
        except InputError:
            if self.state_model_name:
                raise
            return False

    def modes(self, states: States | None, scene: SceneMode | None) -> tuple[States, SceneMode]:
        """Returns `states` and `scene`. If either is None, it is the most that the model can do."""
        if not (states and scene) and self.spec.block_causal and not self.has_state_model:
            hosts.say(f"{self.name} has no state model, which the closed loop and scene state need.")
            return states or "recorded", scene or "off"
        return states or ("predicted" if self.game.movement else "recorded"), scene or "on"

    @property
    def _state_name(self) -> str:
        return self.state_model_name or shipped.for_game(self.game).state

    @property
    def usual_data(self) -> str:
        """The recordings that come with the model: its own if it is on the Hub, or else its game's shipped ones."""
        return self.name if hub.is_address(self.name) else shipped.for_game(self.game).rounds

    @functools.cached_property
    def generator_weights(self) -> Weights:
        """The generator's weights and its prompt, in the form in which clients take them."""
        prompt = without_padding(self.bundle.prompt)
        generator = serving.for_clients(self.spec.generator, self.bundle.params, prompt, eight_bits=self.eight_bits)
        return Weights(generator, prompt)

    def dit(self, batch: Window, params: Params | None = None) -> Generator:
        """Returns the DiT alone, given the controls, cameras and players of a batch from `wc_jax.read_windows`.

        Its methods, such as `bidirectional`, return the flow of noisy latents. Of the batch's own latents it has read
        only frame 0. `params` replace the bundle's weights, so that you can take gradients.
        """
        latents = batch.frames.latents
        if latents.shape[2:] != self.spec.latent_shape:
            raise InputError(f"batch: has other latents than {self.name}; prepare it with `--autoencoder {self.name}`")
        weights = jax.tree.map(jnp.asarray, params or self.bundle.params)
        return bind(self.spec, weights, without_padding(self.bundle.prompt), batch, latents[:, :1])

    def session(
        self,
        players: int | None = None,
        *,
        starts: Sequence[Start] | None = None,
        data: str | os.PathLike | None = None,
        round: str | None = None,
        map: str | None = None,
        seed: int = 0,
        scene: SceneMode | Rule = "on",
        field: FieldMode = "on",
    ) -> Session:
        """Starts a world that is stepped with actions. The first step of a new number of players compiles.

        Args:
            players: How many there are. By default there is one for each of `starts`, or each view of the round.
            starts: Where each player begins. Without them, they begin where the players of a recorded round did.
            data: The folder of recordings that has that round. By default it is the one that comes with the model.
            round: The round's name. By default it is the first that is held out.
            map: The map on which `starts` are. A game with one map needs none.
            seed: The seed of the noise.
            scene: With "off", clients retrieve nothing from each other. "first", "holes" or a function of your own
                replaces the model's rule of retrieval, as `wc_jax.world.retrieval` describes.
            field: With "off", clients are not told where the other players are.
        """
        self.require_causal()
        if scene == "recorded":
            raise InputError("scene: 'recorded' needs recorded frames, which a live session has not; choose another")
        start = self.first_frame(players, starts=starts, data=data, round=round, map=map)
        return self.replay(start, seed=seed, scene=scene, field=field)

    def first_frame(
        self,
        players: int | None = None,
        *,
        starts: Sequence[Start] | None = None,
        data: str | os.PathLike | None = None,
        round: str | None = None,
        map: str | None = None,
    ) -> Replay:
        """Checks these arguments of `session`, and returns the frame 0 that they describe."""
        devices.require_no_fork()
        maps = [m.name for m in self.game.maps]
        if starts is None:
            game_round = self.open_round(data, round)
            if map not in (None, game_round.id.map):
                raise InputError(f"map: round {game_round.id} is not on {map!r}; name another round, or pass starts")
            starts = self._starts_of(game_round, players)
            return first_frame(self.game, self.clock, self.autoencoder, starts, map_name=game_round.id.map)
        if data is not None or round is not None:
            raise InputError("starts: replace a recorded round; leave out data and round")
        if not isinstance(starts, Sequence) or not all(isinstance(start, Start) for start in starts):
            raise InputError("starts: must be a list with a wc_jax.Start for each player")
        if players not in (None, len(starts)):
            raise InputError(f"players: is {players}, but there are {len(starts)} starts; leave it out")
        require_integer("players", len(starts), 1, MAX_CLIENTS)
        map = self._named_map(map)
        for start in starts if self.spec.extents else ():
            require_on_map(self.game, self.spec.map_extents[maps.index(map)], start)
        return first_frame(self.game, self.clock, self.autoencoder, starts, map_name=map)

    def _named_map(self, map: str | None) -> str:
        """Returns `map`, which a game with only one need not name."""
        maps = [m.name for m in self.game.maps]
        if map is None and len(maps) > 1:
            raise InputError(f"map: {self.game.name} has several; name one of {', '.join(maps)}")
        if map not in (None, *maps):
            raise InputError(f"map: {self.game.name} has no map {map!r}; choose from {', '.join(maps)}")
        return map or maps[0]

    def random_starts(
        self, players: int, *, seed: int, data: str | os.PathLike | None = None, map: str | None = None
    ) -> list[Start]:
        """Returns starts from random moments of a random recorded round, for players who join the teams in turn.

        `data` and `map` are as in `session`.
        """
        require_integer("players", players, 1, MAX_CLIENTS)
        require_integer("seed", seed, 0, MAX_SEED)
        map = self._named_map(map)
        recordings = self.open_recordings(data)
        if not (ids := [round_id for round_id in recordings.ids if round_id.map == map]):
            raise InputError(f"{recordings.root}: has no round on {map}; name another map, or other data")
        rng = np.random.default_rng(seed)
        return random_starts(recordings.round(ids[rng.integers(len(ids))]), self.clock, self.autoencoder, players, rng)

    def starts(
        self, players: int | None = None, *, data: str | os.PathLike | None = None, round: str | None = None
    ) -> list[Start]:
        """Returns the starts that `session` would take from a recorded round, to look at or to change."""
        return self._starts_of(self.open_round(data, round), players)

    def _starts_of(self, game_round: Round, players: int | None) -> list[Start]:
        count = min(max(len(game_round.views), 1), MAX_CLIENTS) if players is None else players
        require_integer("players", count, 1, MAX_CLIENTS)
        return recorded_starts(game_round, self.clock, self.autoencoder, count)

    def open_recordings(self, data: str | os.PathLike | None = None, *, round: str | None = None) -> Recordings:
        """Opens recordings of the model's game. From the Hub, only the `round` is fetched, if one is named."""
        devices.require_no_fork()
        name = self.usual_data if data is None else os.fspath(data)
        recordings = published.open_recordings(name, round=round)
        self.bundle.require_game(self.name, recordings.game, name)
        return recordings

    def for_game(self, game: Game) -> "WorldModel":
        """Returns the model with the settings of `game` that its weights do not depend on, such as a movement rule.

        If `game` has no such rule, the model keeps the one that was fitted to its training set. With a `combat` rule
        players fight in the closed loop, and without one they do not.
        """
        game = dataclasses.replace(game, movement=game.movement or self.game.movement)
        if game == self.game:
            return self
        self.bundle.require_game(self.name, game, game.name)
        spec = dataclasses.replace(self.spec, game=game)
        return dataclasses.replace(self, bundle=dataclasses.replace(self.bundle, spec=spec))

    def open_round(self, data: str | os.PathLike | None = None, round: str | None = None) -> Round:
        """Opens a recorded round of the model's game. The defaults are those of `session`."""
        name = self.usual_data if data is None else os.fspath(data)
        round = round or published.usual_round(name)
        return self.open_recordings(name, round=round).find(round)

    def replay(
        self,
        replay: Replay,
        *,
        seed: int = 0,
        states: States = "predicted",
        scene: SceneMode | Rule = "on",
        field: FieldMode = "on",
        local: bool = False,
    ) -> Session:
        """Starts a session at frame 0 of a recorded round, whose controls its `play_back` follows.

        With `local`, it uses only this host's devices.
        """
        require_integer("seed", seed, 0, MAX_SEED)
        client, weights = self.client(players=len(replay.teams), states=states, scene=scene, field=field)
        mesh = client_mesh(len(replay.first_latents), chips=self.chips, local=local)
        driver = MeshDriver(client, self.on_mesh(weights, mesh), mesh)
        decoder = Decoder(self.autoencoder_on(mesh), mesh, len(replay.first_latents))
        return Session(driver, decoder, self.bundle, replay, seed=int(seed))

    def on_mesh(self, weights: Weights, mesh: Mesh) -> Weights:
        """Returns `weights` on the devices. All sessions on a mesh share one copy."""
        key = mesh, weights.state is None
        if key not in self._on_mesh:
            self._on_mesh[key] = hosts.place(weights, serving.shardings(weights, mesh))
        return self._on_mesh[key]

    def autoencoder_on(self, mesh: Mesh) -> Autoencoder:
        """Returns the autoencoder on every device of `mesh`. The default device keeps the copy that it has."""
        if mesh not in self._on_mesh:
            self._on_mesh[mesh] = hosts.place(self.autoencoder, NamedSharding(mesh, PartitionSpec()))
        return self._on_mesh[mesh]

    def most_clients(self, wanted: int, *, states: States = "predicted", scene: SceneMode = "on") -> int:
        """Returns how many of the clients that are `wanted` fit the devices, by an estimate, and at least one."""
        weights = self.client(states=states, scene=scene)[1]
        needs = Needs(self.spec, weights.generator, self.bundle.autoencoder, tree_bytes(weights.state))
        return needs.most_clients(wanted, self.chips) or min(wanted, jax.process_count())

    def require_causal(self) -> None:
        """Raises an error unless the model is block-causal, as clients need. It is from stage 3 on."""
        if not self.spec.block_causal:
            raise InputError(
                f"{self.name}: is from stage {self.spec.stage}, which is not causal; use one from stage 3 or 4"
            )

    def client(
        self,
        *,
        players: int | None = None,
        states: States = "predicted",
        scene: SceneMode | Rule = "on",
        field: FieldMode = "on",
    ) -> tuple[Client, Weights]:
        """Returns a client's pure functions and their weights, for a round of `players` slots."""
        self.require_causal()
        require_choice("states", states, typing.get_args(States))
        if not callable(scene):
            require_choice("scene", scene, (*typing.get_args(MemoryRule), "off"))
        require_choice("field", field, typing.get_args(FieldMode))
        game = dataclasses.replace(self.game, players=players or self.game.players)
        if states == "predicted" and game.movement is None:
            raise InputError(f"{self.name}: {game.name} has no movement rule to predict by; use recorded states")
        client = Client(dataclasses.replace(self.spec, game=game), predicts_states=states == "predicted", field=field)
        if scene != "off" and self.spec.sampling.bank:
            client = dataclasses.replace(client, shares_scene=True, memory=scene)
        if not (client.predicts_states or client.shares_scene):
            return client, self.generator_weights
        window = self.state_model.spec.state_model.window
        if client.predicts_states and (window - 1) % self.spec.block:
            raise InputError(
                f"{self._state_name}: its window of {window} frames is not 1 plus whole "
                f"blocks of {self.spec.block}; train a state model with such a window, or use recorded states"
            )
        tracking = self.state_model.spec.tracking.in_mode(self.tracking)
        if client.fights and not tracking.wall_cells:
            raise InputError(f"tracking: {self.tracking} knows of no walls to stop a shot; choose steady")
        state_spec = dataclasses.replace(self.state_model.spec, game=game, tracking=tracking)
        floors = self.state_model.floors if tracking.steady else None
        weights = self.generator_weights._replace(state=self.state_model.params, floors=floors)
        return dataclasses.replace(client, state_spec=state_spec), weights
