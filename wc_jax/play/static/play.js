// The page: it sends what a person's hands do, and plays the blocks that come back.

const METERED = 16; // The fewest frames over which the frame rate is measured.
const BACKLOG = 4; // The most frames of earlier blocks that are still played.
const DEGREES_PER_PIXEL = 0.1;
const byId = (id) => document.getElementById(id);
const socket = new WebSocket(new URL("socket", location.href).href.replace(/^http/, "ws"));
const wanted = { seat: null, spectate: false };
const codes = new Set(); // Keys and mouse buttons that are down.
const views = new Map(); // By slot.
let world, turn = [0, 0], drawn = [];

function say() {
  if (socket.readyState !== WebSocket.OPEN) return;
  const held = [...codes].map((code) => world.keys[code]);
  socket.send(JSON.stringify({ ...wanted, held, turn, stamp: performance.now() }));
  turn = [0, 0];
}

function element(tag, parent, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

const colour = (slot) => world.colours[slot];

function choose(seat, spectate) {
  Object.assign(wanted, { seat, spectate });
  document.activeElement.blur(); // Or the space bar would press the button again.
  say();
}

function begin() {
  for (const { slot } of world.seats) {
    const button = element("button", byId("seats"));
    button.id = `seat-${slot}`;
    button.style.borderLeftColor = colour(slot);
    button.onclick = () => choose(slot, false);
  }
  byId("spectate").onclick = () => choose(null, true);
  const extra = Object.entries(world.keys).filter(([code]) => !/^(Key[WASD]|Arrow)/.test(code));
  const names = extra.map(([code, name]) => ` ${code.replace(/^(Key|Digit)/, "")}: ${name}.`).join("");
  byId("help").textContent = `W, A, S and D move. The arrows turn, and so does the mouse once you click the view.${names}`;
  drawMap([]);
}

function seat({ taken, own }) {
  for (const { slot, local } of world.seats) {
    const who = slot === own ? "you" : !local ? "remote" : taken.includes(slot) ? "taken" : "free";
    Object.assign(byId(`seat-${slot}`), { textContent: `Seat ${slot}: ${who}`, disabled: who !== "free" });
    byId(`seat-${slot}`).ariaPressed = slot === own;
  }
  byId("spectate").ariaPressed = wanted.spectate;
  const slots = wanted.spectate ? world.seats.map(({ slot }) => slot) : own === null ? [] : [own];
  byId("notice").textContent = slots.length ? "" : "Pick a seat. Bots play the free ones.";
  if (String(slots) === String([...views.keys()])) return;
  views.clear();
  drawn = [];
  byId("views").replaceChildren();
  byId("views").style.gridTemplateColumns = `repeat(${Math.ceil(Math.sqrt(slots.length))}, minmax(0, 1fr))`;
  for (const slot of slots) {
    const canvas = element("canvas", byId("views")), width = slots.length > 1 ? 480 : 768;
    Object.assign(canvas, { width, height: Math.round((width * world.size[0]) / world.size[1]), ariaLabel: `View ${slot}` });
    canvas.onclick = () => wanted.spectate || canvas.requestPointerLock();
    views.set(slot, { pen: canvas.getContext("2d", { alpha: false }), queue: [], due: 0, interval: 0 });
  }
}

async function receive(block) {
  await Promise.all(["view", "field", "depth", "memory"].filter((name) => block[name]).map(async (name) => {
    block[name] = Object.assign(new Image(), { src: block[name] });
    await block[name].decode();
  }));
  const view = views.get(block.slot);
  if (!view) return;
  // What is left of the last block is played faster, so that no delay builds up. A hidden tab drops it.
  view.queue = [...view.queue.slice(-BACKLOG), ...Array.from({ length: world.blockFrames }, (_, frame) => [block, frame])];
  view.interval = (1000 * world.blockFrames) / world.fps / view.queue.length;
  view.due = Math.max(view.due, performance.now());
}

function drawStrip(pen, image, count, frame) {
  const height = image.height / count, row = Math.floor((frame * count) / world.blockFrames);
  // Half a pixel is left out at both ends, where smoothing would mix in the next frame.
  pen.drawImage(image, 0, row * height + 0.5, image.width, height - 1, 0, 0, pen.canvas.width, pen.canvas.height);
}

function badge(pen, x, y, radius, slot) {
  pen.fillStyle = colour(slot);
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  pen.fill();
  Object.assign(pen, { fillStyle: "white", font: `${1.3 * radius}px sans-serif`, textAlign: "center", textBaseline: "middle" });
  pen.fillText(slot, x, y + 1);
}

function drawView(pen, block, frame) {
  const { width, height } = pen.canvas;
  drawStrip(pen, block.view, world.blockFrames, frame);
  if (byId("depth").checked && block.depth) drawStrip(pen, block.depth, world.blockFrames, frame);
  if (byId("field").checked && block.field) drawStrip(pen, block.field, world.blockLatents, frame);
  if (byId("memory").checked && block.retrieved) {
    const left = 0.7 * width - 8, [owner, number] = block.retrieved;
    pen.fillStyle = "black";
    pen.fillRect(left - 2, 6, 0.3 * width + 4, 0.3 * height + 26);
    if (block.memory) pen.drawImage(block.memory, left, 8, 0.3 * width, 0.3 * height);
    Object.assign(pen, { fillStyle: "white", font: "14px sans-serif", textAlign: "left", textBaseline: "middle" });
    pen.fillText(block.memory ? `Seat ${owner}, block ${number}` : "No memory", left + 4, 0.3 * height + 20);
  }
  badge(pen, 22, 22, 14, block.slot);
}

function drawMap(players) {
  const pen = byId("map").getContext("2d"), side = pen.canvas.width, [cx, cy] = world.centre;
  const place = (x, y) => [side * (0.5 + (0.92 * (x - cx)) / world.extent), side * (0.5 - (0.92 * (y - cy)) / world.extent)];
  pen.clearRect(0, 0, side, side);
  Object.assign(pen, { strokeStyle: "#aaafb9", lineWidth: 3 });
  pen.beginPath();
  for (const [from, to] of world.walls) {
    pen.moveTo(...place(...from));
    pen.lineTo(...place(...to));
  }
  pen.stroke();
  players.forEach(([x, y, yaw, here], slot) => {
    if (!here) return;
    const at = place(x, y), facing = (-yaw * Math.PI) / 180;
    pen.fillStyle = `${colour(slot)}44`;
    pen.beginPath();
    pen.moveTo(...at);
    pen.arc(...at, side / 7, facing - world.halfView, facing + world.halfView);
    pen.fill();
    badge(pen, ...at, 18, slot);
  });
}

function drawPanel(block, frame, now) {
  const players = block.players[frame];
  drawMap(players);
  drawn = [...drawn.slice(-4 * METERED), now];
  if (frame === 0 && block.stamp !== null && !wanted.spectate) byId("delay").textContent = `${Math.round(now - block.stamp)} ms`;
  if (frame % 4) return;
  if (drawn.length > METERED) byId("fps").textContent = `${((1000 * (drawn.length - 1)) / (now - drawn[0])).toFixed(1)} fps`;
  byId("peers").replaceChildren();
  for (const { slot, state, ping } of block.peers) {
    const row = element("tr", byId("peers")), [x, y, , here] = players[slot];
    row.id = `peer-${slot}`;
    element("td", row, slot).style.color = colour(slot);
    for (const text of [state, ping === null ? "–" : `${ping} ms`, here ? `${Math.round(x)}, ${Math.round(y)}` : "–"]) element("td", row, text);
  }
}

function tick() {
  const now = performance.now(), lead = wanted.spectate ? world.seats.find(({ local }) => local).slot : wanted.seat;
  for (const [slot, view] of views) {
    if (!view.queue.length || now < view.due) continue;
    const [block, frame] = view.queue.shift();
    view.due = Math.max(view.due + view.interval, now - view.interval);
    drawView(view.pen, block, frame);
    if (slot === lead) drawPanel(block, frame, now);
  }
  if (turn[0] || turn[1]) say();
  setTimeout(() => requestAnimationFrame(tick), 6); // At most about a hundred messages a second, on any screen.
}

function press(event, code, down) {
  if (!world || wanted.seat === null || !(code in world.keys) || (down && (event.ctrlKey || event.metaKey))) return;
  event.preventDefault();
  if (codes.has(code) === down) return;
  down ? codes.add(code) : codes.delete(code);
  say();
}

onkeydown = (event) => press(event, event.code, true);
onkeyup = (event) => press(event, event.code, false);
onmousedown = (event) => document.pointerLockElement && press(event, `Mouse${event.button}`, true);
onmouseup = (event) => press(event, `Mouse${event.button}`, false);
onmousemove = ({ movementX, movementY }) => {
  if (document.pointerLockElement) turn = [turn[0] + DEGREES_PER_PIXEL * movementY, turn[1] - DEGREES_PER_PIXEL * movementX];
};
onblur = () => {
  codes.clear();
  say();
};
socket.onmessage = ({ data }) => {
  const message = JSON.parse(data);
  if (message.world) {
    world = message.world;
    begin();
    tick();
  }
  if (message.seating) seat(message.seating);
  if (message.block) receive(message.block);
};
socket.onclose = () => (byId("notice").textContent = "The game has stopped. Start wc-jax play again, and reload this page.");
