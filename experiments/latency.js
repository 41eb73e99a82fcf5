// Runs in a seated tab of experiments/latency.py, and leaves its times in `window.trials`.
(count) => void (window.trials = (async () => {
  const canvas = document.querySelector("figure > canvas"), pen = canvas.getContext("2d");
  const pixels = () => pen.getImageData(0, canvas.height / 4, canvas.width, canvas.height / 2).data;
  const gap = (a, b) => { let sum = 0; for (let i = 1; i < a.length; i += 12) sum += Math.abs(a[i] - b[i]); return 12 * sum / a.length; };
  const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
  async function trial(act) {
    await sleep(1500 + 500 * Math.random()); // For the player to come to rest.
    const earlier = pixels();
    await sleep(250);
    const before = pixels(), threshold = Math.max(2 * gap(earlier, before), 0.5), start = performance.now();
    act();
    do await new Promise(requestAnimationFrame);
    while (gap(pixels(), before) < threshold && performance.now() < start + 1500);
    return performance.now() - start;
  }
  const times = { key: [], mouse: [] };
  for (let n = 0; n < count; n++) {
    const code = ["KeyA", "KeyD"][n % 2];
    times.key.push(await trial(() => dispatchEvent(new KeyboardEvent("keydown", { code }))));
    dispatchEvent(new KeyboardEvent("keyup", { code }));
    if (n % 4 === 3) times.mouse.push(await trial(() => dispatchEvent(new MouseEvent("mousemove", { movementX: 100 }))));
  }
  return { ...times, fps: parseFloat(document.getElementById("fps").textContent) };
})());
