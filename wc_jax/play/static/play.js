// The page: it keeps a connection and a seat, sends what a person's hands do, and shows the frames that come back.

import { Input } from "./input.js";
import { drawMap } from "./map.js";
import { View, element } from "./view.js";

const METERED = 16; // The fewest frames over which the frame rate is measured.
const MOST_LEAD = 40; // Degrees by which the view may be turned ahead of its frame.
const TURN_MS = 25; // The least time between two messages about turning,
const HEARTBEAT_MS = 250; // and the most between any two.
const RETRY_MS = 1000;
const byId = (id) => document.getElementById(id);
const overlays = () => ["field", "depth", "memory"].filter((name) => byId(name).checked);

// The tab's name and its place outlast a reload.
const place = JSON.parse(sessionStorage.place ?? "null") ?? { name: String(crypto.getRandomValues(new Uint32Array(3))), seat: null, spectate: false };
const views = new Map(); // By slot.
let socket, world, input, seating = { own: null }, arrivals = [], said = { time: 0 };

function say(extra = {}) {
  if (socket.readyState !== WebSocket.OPEN || !input) return;
  said = { time: performance.now(), held: String(input.held), turn: String([input.turned, input.rate]) };
  const { held, turned, rate } = input;
  socket.send(JSON.stringify({ ...extra, overlays: overlays(), hands: seating.hands ?? "", held, turned, rate, stamp: said.time }));
}

function choose(seat, spectate) {
  sessionStorage.place = JSON.stringify(Object.assign(place, { seat, spectate }));
  document.activeElement.blur(); // Or the space bar would press the button again.
  say({ place });
}

function begin() {
  input = new Input(world, say);
  byId("seats").replaceChildren();
  for (const { slot } of world.seats) {
    element("button", byId("seats"), { id: `seat-${slot}`, onclick: () => choose(slot, false) }).style.borderLeftColor = world.colours[slot];
  }
  byId("spectate").onclick = () => choose(null, !seating.spectating);
  const extra = Object.entries(world.keys).filter(([code]) => !/^(Key[WASD]|Arrow)/.test(code));
  const names = extra.map(([code, name]) => ` ${code.replace(/^(Key|Digit)/, "")}: ${name}.`).join("");
  byId("help").textContent = `W, A, S and D move. Turn with the arrows, or click the view to use the mouse; Esc frees it. A gamepad works too.${names}`;
  byId("depth-range").textContent = `from ${world.depthRange.map(Math.round).join(" to ")} u`;
  byId("views").style.setProperty("--aspect", world.size[1] / world.size[0]);
  byId("notice").textContent = "";
  seating = { own: null };
  views.clear();
  say({ place });
}

function seat(now) {
  for (const { slot, local } of world.seats) {
    const who = slot === now.own ? "you" : !local ? "remote" : now.taken.includes(slot) ? "taken" : "free";
    Object.assign(byId(`seat-${slot}`), { textContent: `Seat ${slot}: ${who}`, disabled: who !== "free", ariaPressed: slot === now.own });
  }
  byId("spectate").ariaPressed = now.spectating;
  const isBeaten = now.own === null && now.taken.includes(place.seat);
  byId("notice").textContent = isBeaten ? `Someone else has seat ${place.seat}. Pick another, or wait for it.` : "";
  if (now.hands !== seating.hands) input.reset(now.own !== null);
  seating = now;

  const slots = now.spectating ? world.seats.map(({ slot }) => slot) : now.own === null ? [] : [now.own];
  byId("welcome").hidden = slots.length > 0;
  byId("details").hidden = !slots.length;
  if (slots.length && String([slots, now.spectating]) === byId("views").dataset.shows && views.size) return;
  byId("views").dataset.shows = String([slots, now.spectating]);
  byId("views").replaceChildren();
  byId("views").style.gridTemplateColumns = `repeat(${Math.ceil(Math.sqrt(slots.length))}, minmax(0, 1fr))`;
  views.clear();
  arrivals = [];
  for (const slot of slots) views.set(slot, new View(byId("views"), world, slot, `Seat ${slot}`));
  if (now.own !== null) input.attach(views.get(now.own).figure);
}

function showPanel(frame) {
  const now = performance.now();
  if (frame.number !== arrivals.at(-1)?.number) arrivals = [...arrivals.slice(-4 * METERED), { now, number: frame.number }];
  if (frame.stamp && frame.hands === seating.hands) byId("delay").textContent = `${Math.round(now - frame.stamp)} ms`;
  if (frame.number % 2 === 0) drawMap(byId("map"), world, frame.players, seating.own);
  if (!frame.peers) return;
  if (arrivals.length > METERED) byId("fps").textContent = `${((1000 * (arrivals.length - 1)) / (now - arrivals[0].now)).toFixed(1)} fps`;
  byId("peers").replaceChildren();
  for (const { slot, state, ping } of frame.peers) {
    const row = element("tr", byId("peers"), { id: `peer-${slot}` }), [x, y, , here] = frame.players[slot];
    element("td", row, { textContent: slot }).style.color = world.colours[slot];
    for (const textContent of [state, ping === null ? "–" : `${ping} ms`, here ? `${Math.round(x)}, ${Math.round(y)}` : "–"]) element("td", row, { textContent });
  }
}

// Returns the turn that a view's frame lacks, after holding the person's total within what the game can catch up with.
function lead({ frame }) {
  if (!frame?.hands || frame.hands !== seating.hands) return [0, 0];
  const limit = world.turnRates[0] && world.pitchLimit;
  const turn = input.turned.map((total, axis) => Math.max(-MOST_LEAD, Math.min(total - frame.turned[axis], MOST_LEAD)));
  turn[0] = limit && Math.max(-limit - frame.pitch, Math.min(turn[0], limit - frame.pitch));
  input.turned = turn.map((angle, axis) => frame.turned[axis] + angle);
  return turn;
}

async function receive(frame) {
  const view = views.get(frame.slot);
  if (!view || !frame.view) return;
  await view.receive(frame, overlays());
  view.inset.hidden = !byId("memory").checked;
  view.draw(lead(view));
  if (frame.slot === (seating.own ?? world.seats.find(({ local }) => local).slot)) showPanel(frame);
}

function tick() {
  requestAnimationFrame(tick);
  if (!input?.active) return;
  input.advance();
  const view = views.get(seating.own), waited = performance.now() - said.time;
  view?.draw(lead(view));
  const hasTurned = String([input.turned, input.rate]) !== said.turn;
  if (String(input.held) !== said.held || waited > (hasTurned ? TURN_MS : HEARTBEAT_MS)) say();
}

function connect() {
  socket = new WebSocket(new URL("socket", location.href).href.replace(/^http/, "ws"));
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    if (message.world) {
      world = message.world;
      begin();
    }
    if (message.seating) seat(message.seating);
    if (message.players) drawMap(byId("map"), world, message.players, null);
    if (message.frame) receive(message.frame);
  };
  socket.onclose = () => {
    input?.reset(false);
    byId("notice").textContent = "The connection is lost. Trying again… If the game has stopped, start wc-jax play again.";
    setTimeout(connect, RETRY_MS);
  };
}

for (const name of ["field", "depth", "memory"]) byId(name).onchange = () => say();
connect();
tick();
