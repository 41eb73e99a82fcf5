// The page: it keeps a connection and a seat, sends what a person's hands do, and shows the frames that come back.

import { Hud } from "./hud.js";
import { Input } from "./input.js";
import { drawMap } from "./map.js";
import { isSilent, notice } from "./notice.js";
import { View, element } from "./view.js";

const METERED = 16; // The fewest frames over which the frame rate is measured.
const MOST_LEAD = 20; // Degrees by which the view may be turned ahead of its frame. Its edge is stretched over those.
const MOST_OWED = 360; // Degrees of a fast turn that the frames may still have to catch up with.
const TURN_MS = 25; // The least time between two messages about turning,
const HEARTBEAT_MS = 250; // and the most between any two.
const RETRY_MS = 1000;
const NO_SEAT = -1;
const KEY_NAMES = { Mouse0: "Click", Mouse2: "Right click", ShiftLeft: "Shift" };
const byId = (id) => document.getElementById(id);
const within = (value, limit) => Math.max(-limit, Math.min(value, limit));
const overlays = () => ["field", "depth", "memory"].filter((name) => byId(name).checked);

// The browser's name outlasts its tabs, and a tab's place outlasts a reload.
localStorage.browser ??= String(crypto.getRandomValues(new Uint32Array(3)));
const place = { seat: null, spectate: false, ...JSON.parse(sessionStorage.place ?? "{}"), name: localStorage.browser };
const views = new Map(); // By slot.
const link = { connected: false, restarted: false, began: 0, heard: 0 };
let socket, world, input, hud, seating = { own: null }, peers = [], arrivals = [], said = { time: 0 };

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

function help() {
  const keys = Map.groupBy(Object.keys(world.keys).filter((code) => !/^(Key[WASD]|Arrow)/.test(code)), (code) => world.keys[code]);
  const lines = [...keys].map(([name, codes]) => ` ${codes.map((code) => KEY_NAMES[code] ?? code.replace(/^(Key|Digit)/, "")).join(" or ")}: ${name}.`);
  return `W, A, S and D move. Turn with the arrows, or click the view to use the mouse; Esc frees it. A gamepad works too.${lines.join("")}`;
}

function begin(now) {
  Object.assign(link, { connected: true, restarted: Boolean(world) && world.game !== now.game, began: performance.now() });
  world = now;
  input = new Input(world, say, () => 2 ** byId("sensitivity").value);
  byId("seats").replaceChildren();
  for (const { slot } of world.seats) {
    const onclick = () => choose(slot === seating.own ? NO_SEAT : slot, false);
    element("button", byId("seats"), { id: `seat-${slot}`, onclick }).style.borderLeftColor = world.colours[slot];
  }
  byId("help").textContent = help();
  byId("depth-range").textContent = `from ${world.depthRange.map(Math.round).join(" to ")} u`;
  byId("views").style.setProperty("--aspect", world.size[1] / world.size[0]);
  seating = { own: null };
  peers = [];
  views.clear();
  say({ place });
}

function seat(now) {
  for (const { slot, local } of world.seats) {
    const isOwn = slot === now.own, who = isOwn ? "you" : !local ? "remote" : now.taken.includes(slot) ? "taken" : "free";
    Object.assign(byId(`seat-${slot}`), { textContent: `Seat ${slot}: ${who}`, title: isOwn ? "Leave it to a bot" : "", disabled: !isOwn && who !== "free", ariaPressed: isOwn });
  }
  byId("spectate").ariaPressed = now.spectating;
  if (now.own !== null && place.seat === null) sessionStorage.place = JSON.stringify(Object.assign(place, { seat: now.own }));
  if (now.hands !== seating.hands) input.reset(now.own !== null);
  seating = now;

  const slots = now.spectating ? world.seats.map(({ slot }) => slot) : now.own === null ? [] : [now.own];
  byId("welcome").hidden = slots.length > 0;
  byId("details").hidden = byId("full-screen").hidden = !slots.length;
  if (slots.length && String([slots, now.own]) === byId("views").dataset.shows && views.size) return;
  byId("views").dataset.shows = String([slots, now.own]);
  byId("views").replaceChildren();
  byId("views").style.gridTemplateColumns = `repeat(${Math.ceil(Math.sqrt(slots.length))}, minmax(0, 1fr))`;
  views.clear();
  arrivals = [];
  for (const slot of slots) views.set(slot, new View(byId("views"), world, slot));
  const figure = views.get(now.own)?.figure;
  hud = figure && world.combat && new Hud(figure, world, now.own);
  if (figure) input.attach(figure);
}

function showPanel(frame) {
  const now = performance.now();
  if (frame.number !== arrivals.at(-1)?.number) arrivals = [...arrivals.slice(-4 * METERED), { now, number: frame.number }];
  if (frame.stamp && frame.hands === seating.hands) byId("delay").textContent = `${Math.round(now - frame.stamp)} ms`;
  if (frame.number % 2 === 0) drawMap(byId("map"), world, frame.players, seating.own);
  if (!frame.peers) return;
  if (arrivals.length > METERED) byId("fps").textContent = `${((1000 * (arrivals.length - 1)) / (now - arrivals[0].now)).toFixed(1)} fps`;
  byId("peers").replaceChildren();
  peers = frame.peers;
  for (const { slot, state, ping } of peers) {
    views.get(slot)?.label(["in time", "late"].includes(state) ? "" : state);
    const row = element("tr", byId("peers"), { id: `peer-${slot}` }), [x, y, , here] = frame.players[slot];
    element("td", row, { textContent: slot }).style.color = world.colours[slot];
    for (const textContent of [state, ping === null ? "–" : `${ping} ms`, here ? `${Math.round(x)}, ${Math.round(y)}` : "–"]) element("td", row, { textContent });
  }
}

// Returns as much of the turn that a view's frame lacks as can be shown at once. The frames catch up with the rest.
function lead({ frame }) {
  if (!frame?.hands || frame.hands !== seating.hands) return [0, 0];
  const limit = world.turnRates[0] && world.pitchLimit;
  const turn = input.turned.map((total, axis) => within(total - frame.turned[axis], MOST_OWED));
  turn[0] = limit && within(frame.pitch + turn[0], limit) - frame.pitch;
  input.turned = turn.map((angle, axis) => frame.turned[axis] + angle);
  return turn.map((angle) => (hud?.dead ? 0 : within(angle, MOST_LEAD)));
}

async function receive(frame) {
  const view = views.get(frame.slot);
  if (!view || !frame.view) return;
  await view.receive(frame, overlays());
  view.inset.hidden = !byId("memory").checked;
  view.draw(lead(view));
  if (frame.slot === seating.own) hud?.show(frame);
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

function showNotice() {
  const text = notice({ ...link, world, peers, seating, place });
  if (text !== byId("notice").textContent) byId("notice").textContent = text;
  if (isSilent(link.heard)) byId("fps").textContent = "–";
}

function connect() {
  socket = new WebSocket(new URL("socket", location.href).href.replace(/^http/, "ws"));
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    link.heard = performance.now();
    if (message.world) begin(message.world);
    if (message.peers) peers = message.peers;
    if (message.seating) seat(message.seating);
    if (message.players) drawMap(byId("map"), world, message.players, null);
    if (message.frame) receive(message.frame);
  };
  socket.onclose = () => {
    input?.reset(false);
    link.connected = false;
    setTimeout(connect, RETRY_MS);
  };
}

for (const name of ["field", "depth", "memory"]) byId(name).onchange = () => say();
byId("spectate").onclick = () => choose(place.seat, !seating.spectating);
byId("full-screen").onclick = ({ target }) => byId("views").requestFullscreen().finally(() => target.blur());
byId("sensitivity").value = localStorage.sensitivity ?? 0;
byId("sensitivity").onchange = ({ target }) => {
  localStorage.sensitivity = target.value;
  target.blur(); // Or the arrows would move it.
};
setInterval(showNotice, HEARTBEAT_MS);
connect();
tick();
