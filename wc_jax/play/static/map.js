// The map, with each player's place and field of view. The viewer's own is larger and ringed.

export function drawMap(canvas, world, players, own) {
  const pen = canvas.getContext("2d"), side = canvas.width, [cx, cy] = world.centre, halfView = Math.atan(world.tanHalfView[0]);
  const place = (x, y) => [side * (0.5 + (0.92 * (x - cx)) / world.extent), side * (0.5 - (0.92 * (y - cy)) / world.extent)];
  pen.clearRect(0, 0, side, side);
  Object.assign(pen, { strokeStyle: "#aaafb9", lineWidth: 2, textAlign: "center", textBaseline: "middle" });
  pen.beginPath();
  for (const [from, to] of world.walls) {
    pen.moveTo(...place(...from));
    pen.lineTo(...place(...to));
  }
  pen.stroke();
  for (const slot of [...players.keys()].sort((a, b) => (a === own) - (b === own))) {
    const [x, y, yaw, here] = players[slot];
    if (!here) continue;
    const at = place(x, y), facing = (-yaw * Math.PI) / 180, isOwn = slot === own;
    pen.fillStyle = isOwn ? "#ffffff55" : `${world.colours[slot]}44`;
    pen.beginPath();
    pen.moveTo(...at);
    pen.arc(...at, side / (isOwn ? 5 : 8), facing - halfView, facing + halfView);
    pen.fill();
    Object.assign(pen, { fillStyle: world.colours[slot], strokeStyle: "white", lineWidth: 4, font: "bold 17px sans-serif" });
    pen.beginPath();
    pen.arc(...at, isOwn ? 22 : 13, 0, 2 * Math.PI);
    pen.fill();
    if (isOwn) pen.stroke();
    pen.fillStyle = "white";
    pen.fillText(isOwn ? "You" : slot, at[0], at[1] + 1);
  }
}
