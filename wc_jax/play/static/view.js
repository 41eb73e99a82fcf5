// One player's view: its newest frame, turned at once by as much as the generated frames still lack.

const RADIANS = Math.PI / 180;

export function element(tag, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function decode(base64) {
  return createImageBitmap(new Blob([Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0))]));
}

// Returns the rotation from a camera with this pitch and yaw to the world. A camera's axes are right, down and ahead.
function rotation(pitch, yaw) {
  const [cp, sp, cy, sy] = [Math.cos(pitch * RADIANS), Math.sin(pitch * RADIANS), Math.cos(yaw * RADIANS), Math.sin(yaw * RADIANS)];
  return [[cy, sp * sy, -cp * sy], [0, cp, sp], [sy, -sp * cy, cp * cy]];
}

// Fills `target` with what a camera sees of `source` after a `turn` from `pitch`. The edge fills what was not in view.
export function reproject(source, target, [tanX, tanY], pitch, turn) {
  const [before, after] = [rotation(pitch, 0), rotation(pitch + turn[0], turn[1])];
  const [[a, b, c], [d, e, f], [g, h, i]] = [0, 1, 2].map((row) =>
    [0, 1, 2].map((column) => before.reduce((sum, axis, k) => sum + axis[row] * after[k][column], 0)),
  );
  const { width, height } = source, from = new Uint32Array(source.data.buffer), to = new Uint32Array(target.data.buffer);
  for (let row = 0, index = 0; row < height; row++) {
    const y = ((2 * row + 1) / height - 1) * tanY;
    for (let column = 0; column < width; column++) {
      const x = ((2 * column + 1) / width - 1) * tanX, z = Math.max(g * x + h * y + i, 0.01);
      const u = Math.min(Math.max((((a * x + b * y + c) / z / tanX + 1) * width) / 2, 0), width - 1);
      const v = Math.min(Math.max((((d * x + e * y + f) / z / tanY + 1) * height) / 2, 0), height - 1);
      to[index++] = from[(v | 0) * width + (u | 0)];
    }
  }
}

export class View {
  frame = null; // The newest that has been decoded.
  #drawn = ""; // What is on the canvas.
  #received = 0;
  #decoded = 0;

  constructor(parent, world, slot) {
    const [height, width] = world.size;
    Object.assign(this, { world, slot });
    this.figure = element("figure", parent);
    this.pen = element("canvas", this.figure, { width, height, ariaLabel: `View ${slot}` }).getContext("2d", { alpha: false, willReadFrequently: true });
    this.scratch = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
    this.turned = new ImageData(width, height);
    this.caption = element("figcaption", this.figure);
    this.caption.style.background = world.colours[slot];
    this.label("");
    this.inset = element("div", this.figure, { className: "memory-inset", hidden: true });
    this.memory = element("canvas", this.inset, { width, height }).getContext("2d");
    this.source = element("span", this.inset);
  }

  // Says why the picture is not live, if it is not.
  label(trouble) {
    this.caption.textContent = trouble ? `Seat ${this.slot}: ${trouble}` : `Seat ${this.slot}`;
    this.figure.classList.toggle("stale", Boolean(trouble));
  }

  async receive(frame, overlays) {
    const order = ++this.#received, names = ["view", "depth", "field"].filter((name) => frame[name] && (name === "view" || overlays.includes(name)));
    const pictures = await Promise.all(names.map((name) => decode(frame[name])));
    if (order < this.#decoded) return;
    const { width, height } = this.pen.canvas;
    for (const picture of pictures) {
      this.scratch.drawImage(picture, 0, 0, width, height);
      picture.close();
    }
    this.pixels = this.scratch.getImageData(0, 0, width, height);
    this.frame = frame;
    this.#decoded = order;
    if (!frame.retrieved) return;
    const [owner, block] = frame.retrieved;
    this.source.textContent = frame.memory ? `Seat ${owner} saw this in block ${block}` : "Nothing new is in view";
    frame.memory ? this.memory.drawImage(await decode(frame.memory), 0, 0) : this.memory.clearRect(0, 0, width, height);
  }

  // Draws the newest frame with the `turn` that it lacks, unless that is there already.
  draw(turn = [0, 0]) {
    const state = String([this.#decoded, turn.map((angle) => angle.toFixed(1))]);
    if (!this.frame || state === this.#drawn) return;
    this.#drawn = state;
    const isTurned = turn.some((angle) => Math.abs(angle) > 0.1);
    if (isTurned) reproject(this.pixels, this.turned, this.world.tanHalfView, this.frame.pitch, turn);
    this.pen.putImageData(isTurned ? this.turned : this.pixels, 0, 0);
  }
}
