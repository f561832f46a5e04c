// The image viewer. Frames come one at a time with their real values, and are windowed here.
if (document.getElementById("viewer")) {
  const root = document.getElementById("viewer");
  const part = (selector) => root.querySelector(selector);
  const canvas = part("canvas"), slider = part("input"), legend = part(".layers");
  const seriesMenu = part("[name=series]"), presetMenu = part("[name=preset]");
  const fold = root.dataset.answer === "folded" ? document.getElementById("answer") : null;
  const showsAnswer = () => root.dataset.answer === "shown" || Boolean(fold?.open);

  const TYPES = { uint8: Uint8Array, int8: Int8Array, uint16: Uint16Array, int16: Int16Array, float32: Float32Array };
  const REFUSALS = {
    401: "Your session has ended. Log in again to see the images.",
    409: "The study has changed since this page was opened. Open it again.",
    410: "This image is no longer stored here.",
    422: "This image is damaged, or of a kind that can't be shown here.",
  };
  const PREVIEW_SIDE = 700, KEPT_BYTES = 256e6, AHEAD = [1, -1, 2, 3, -2, 4, 5, 6], WHEEL_NOTCH = 50;

  let all = [], presets = [];
  let series = null; // the chosen one of `all`, which keeps its slice, its view and its layers
  let shown = null; // the frame on the screen; all captions and contours are its own, also while another loads
  let dragging = "window", hasContours = true, direction = 1, isLoading = false, pointer = null;
  const kept = new Map();

  const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
  const freshView = () => ({ zoom: 1, x: 0, y: 0, window: null, isInverted: false });
  const say = (text) => { part(".message").textContent = text; };

  async function ask(path, query = "") {
    const address = `/studies/${root.dataset.study}/${path}?stamp=${root.dataset.stamp}${query}`;
    const response = await fetch(address, { redirect: "manual" }).catch(() => null);
    if (response?.ok) return response;
    throw new Error(REFUSALS[response?.type === "opaqueredirect" ? 401 : response?.status] ?? "The node did not answer.");
  }
  const askJson = async (path) => (await ask(path)).json();

  // Loading

  async function fetchFrame(owner, index, side) {
    const response = await ask(`series/${owner.number}/${index}`, side ? `&side=${side}` : "");
    const frame = { ...JSON.parse(response.headers.get("X-Frame")), owner, index };
    frame.values = new TYPES[frame.type](await response.arrayBuffer());
    frame.width = Math.ceil(frame.columns / frame.step);
    frame.height = Math.ceil(frame.rows / frame.step);
    return frame;
  }

  const keyOf = (owner, index) => `${owner.number}/${index}`;
  const needsPaths = (frame) => showsAnswer() && frame.owner.layers?.length > 0 && !frame.paths;
  const isReady = (frame) => frame?.step === 1 && !needsPaths(frame);

  // One step towards a whole frame with its contours. Of a large one, a thinned-out copy comes first.
  async function advance(owner, index) {
    const key = keyOf(owner, index), before = kept.get(key);
    const paths = needsPaths(before ?? { owner }) && askJson(`answer/${key}`).then(
      (texts) => texts.map((text) => text && { outline: new Path2D(text), length: text.length }),
      () => "failed",
    );
    const frame = before?.step === 1 ? before : await fetchFrame(owner, index, before ? 0 : PREVIEW_SIDE);
    frame.paths = (await paths) || before?.paths;
    kept.delete(key);
    kept.set(key, frame);
    let bytes = 0;
    for (const [old, one] of [...kept].reverse()) {
      if (bytes > KEPT_BYTES) kept.delete(old);
      bytes += one.values.byteLength;
    }
    return frame;
  }

  // One request at a time, always for what is wanted now, so that fast scrolling leaves no queue behind.
  async function load() {
    if (kept.has(keyOf(series, series.index))) show(kept.get(keyOf(series, series.index)));
    if (isLoading) return;
    isLoading = true;
    for (const failed = new Set(); ; ) {
      const owner = series, at = series.index;
      const isSmall = shown?.owner === owner && shown.values.byteLength < KEPT_BYTES / 64;
      const index = [0, ...(isSmall ? AHEAD : [])].map((step) => at + step * direction).find((one) =>
        one >= 0 && one < owner.count && !isReady(kept.get(keyOf(owner, one))) && !failed.has(keyOf(owner, one) + (one === at)));
      if (index === undefined) break;
      try {
        const frame = await advance(owner, index);
        const isOnTheWay = index === at && !kept.has(keyOf(series, series.index));
        if (owner === series && (index === series.index || isOnTheWay)) show(frame);
      } catch (error) {
        failed.add(keyOf(owner, index) + (index === at));
        if (owner === series && index === series.index) show(null, error.message);
      }
    }
    isLoading = false;
  }

  function show(frame, message = "") {
    shown = frame;
    say(frame?.paths === "failed" || (frame?.owner.lacksMasks && showsAnswer()) ? "The contours could not be loaded." : message);
    redraw();
  }

  async function choose(number) {
    const chosen = (series = all[number]);
    seriesMenu.value = number;
    slider.hidden = chosen.count < 2;
    slider.max = chosen.count;
    listLayers();
    if (shown?.owner !== chosen) show(null, "Loading the image…");
    goTo(chosen.index);
    if (!showsAnswer() || chosen.layers) return;
    const from = chosen.index;
    const answer = await askJson(`answer/${number}`).catch(() => null);
    chosen.lacksMasks = !answer;
    chosen.layers = answer?.layers.map((layer) => ({ ...layer, isOn: true }));
    if (chosen.index === from) chosen.index = answer?.start ?? from;
    if (chosen !== series) return;
    listLayers();
    goTo(chosen.index);
  }

  function goTo(index) {
    const next = clamp(index, 0, series.count - 1);
    direction = Math.sign(next - series.index) || direction;
    series.index = next;
    slider.value = next + 1;
    load();
  }

  function listLayers() {
    if (!legend) return;
    const layers = (showsAnswer() && series.layers) || [];
    legend.hidden = !layers.length;
    legend.querySelector("span").replaceChildren(...layers.map((layer) => {
      const button = document.createElement("button"), line = document.createElement("i");
      line.style.color = layer.colour;
      line.className = layer.is_possible ? "possible" : "";
      button.append(line, `${layer.title}, ${layer.is_possible ? "possible" : "model"}${layer.is_empty ? ": empty" : ""}`);
      button.disabled = layer.is_empty;
      button.ariaPressed = layer.isOn;
      button.addEventListener("click", () => { button.ariaPressed = layer.isOn = !layer.isOn; redraw(); });
      return button;
    }));
  }

  // Drawing

  function currentWindow() {
    const owner = shown.owner;
    if (owner.is_volume) owner.window ??= shown.window;
    return owner.view.window ?? owner.window ?? shown.window;
  }

  // From the frame's columns and rows to the canvas, in CSS pixels.
  function placement() {
    const { zoom, x, y } = shown.owner.view, width = canvas.clientWidth, height = canvas.clientHeight;
    const scale = zoom * Math.min(width / shown.columns, height / (shown.rows * shown.aspect));
    return new DOMMatrix().translate(width / 2 + x, height / 2 + y).scale(scale, scale * shown.aspect)
      .translate(-shown.columns / 2, -shown.rows / 2);
  }

  const picture = document.createElement("canvas");
  let painted = null, sharpening = 0, isDrawDue = false;

  // Every `stride`th value becomes a grey or a colour.
  function paint(low, high, isInverted, stride) {
    const { values, channels, width, height, slope, intercept } = shown;
    const columns = Math.ceil(width / stride), rows = Math.ceil(height / stride);
    const image = new ImageData(columns, rows), bytes = image.data;
    const [black, white] = isInverted ? [high, low] : [low, high];
    const gain = (255 * slope) / (white - black), offset = (255 * (intercept - black)) / (white - black);
    const green = channels === 3 ? 1 : 0, blue = 2 * green;
    for (let row = 0, to = 0; row < height; row += stride) {
      for (let from = row * width * channels, end = from + width * channels; from < end; from += stride * channels) {
        bytes[to++] = values[from] * gain + offset;
        bytes[to++] = values[from + green] * gain + offset;
        bytes[to++] = values[from + blue] * gain + offset;
        bytes[to++] = 255;
      }
    }
    Object.assign(picture, { width: columns, height: rows }).getContext("2d").putImageData(image, 0, 0);
  }

  function redraw() {
    root.ariaBusy = true;
    if (!isDrawDue) requestAnimationFrame(() => { isDrawDue = false; draw(false); });
    isDrawDue = true;
  }

  function draw(isAtRest) {
    const context = canvas.getContext("2d"), density = devicePixelRatio;
    canvas.width = Math.round(canvas.clientWidth * density);
    canvas.height = Math.round(canvas.clientHeight * density);
    clearTimeout(sharpening);
    caption();
    if (!shown) { root.ariaBusy = isLoading; return; }
    const [low, high] = currentWindow(), isInverted = shown.is_inverted !== shown.owner.view.isInverted;
    const look = [low, high, isInverted].join();
    // A large frame follows the hand at about a megapixel, and is painted in full once that rests.
    const stride = isAtRest ? 1 : Math.ceil(Math.sqrt((shown.width * shown.height) / 1.1e6));
    if (painted?.frame !== shown || painted.look !== look || stride < painted.stride) {
      paint(low, high, isInverted, stride);
      painted = { frame: shown, look, stride };
    }
    const matrix = new DOMMatrix().scale(density).multiply(placement()), size = shown.step * painted.stride;
    const isCoarse = !isAtRest && stride > 1;
    if (isCoarse) sharpening = setTimeout(() => draw(true), 150);
    context.setTransform(matrix);
    context.imageSmoothingQuality = isCoarse || matrix.a * size > 1 ? "low" : "high";
    // A thinned-out copy's value lies at the first of the pixels that it stands for.
    context.drawImage(picture, (1 - size) / 2, (1 - size) / 2, picture.width * size, picture.height * size);
    context.resetTransform();
    if (hasContours && showsAnswer() && Array.isArray(shown.paths)) drawContours(context, matrix, density);
    root.ariaBusy = isCoarse || !isReady(shown) || shown.index !== series.index;
  }

  // Own masks come on top, and a small one above a large one whose border it shares.
  // A dark edge sets the lines off from bright tissue.
  function drawContours(context, matrix, density) {
    const lines = shown.owner.layers.flatMap((layer, place) => {
      if (!layer.isOn || !shown.paths[place]) return [];
      const path = new Path2D();
      path.addPath(shown.paths[place].outline, matrix);
      return [{ ...layer, path, length: shown.paths[place].length }];
    }).sort((one, other) => other.is_possible - one.is_possible || other.length - one.length);
    for (const isEdge of [true, false]) {
      for (const line of lines) {
        context.setLineDash(line.is_possible ? [6 * density, 5 * density] : []);
        context.lineWidth = (isEdge ? 4 : 2) * density;
        context.strokeStyle = isEdge ? "#0007" : line.colour;
        context.stroke(line.path);
      }
    }
  }

  const rounded = (value) => (Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(4)));

  function caption() {
    const write = (element, text) => { if (element.textContent !== text) element.textContent = text; };
    root.querySelectorAll(".side").forEach((side, place) => write(side, shown?.sides[place] ?? ""));
    write(part(".slice"), shown?.caption ?? "");
    write(part(".value"), valueAtPointer());
    presetMenu.hidden = shown ? shown.unit !== "HU" : presetMenu.hidden;
    if (!shown) return write(part(".window"), "");
    const [low, high] = currentWindow(), { zoom, isInverted } = shown.owner.view;
    presetMenu.selectedIndex = presets.findIndex((preset) => preset[0] === low && preset[1] === high) + 1;
    const states = [`W ${rounded(high - low)} L ${rounded((low + high) / 2)}`, `×${zoom.toFixed(1)}`];
    write(part(".window"), [...states, isInverted && "inverted", shown.step > 1 && "loading"].filter(Boolean).join(" · "));
  }

  function valueAtPointer() {
    if (!pointer || shown?.step !== 1 || shown.channels !== 1) return "";
    const { x, y } = placement().inverse().transformPoint(pointer);
    if (!(x >= 0 && x < shown.columns && y >= 0 && y < shown.rows)) return "";
    const value = shown.values[Math.floor(y) * shown.columns + Math.floor(x)] * shown.slope + shown.intercept;
    return `${rounded(value)} ${shown.unit}`.trim();
  }

  // Mouse and keys

  function zoom(factor, around = { x: canvas.clientWidth / 2, y: canvas.clientHeight / 2 }) {
    const view = series.view, change = clamp(view.zoom * factor, 0.5, 64) / view.zoom;
    view.zoom *= change;
    pan((change - 1) * (view.x + canvas.clientWidth / 2 - around.x), (change - 1) * (view.y + canvas.clientHeight / 2 - around.y));
  }

  function pan(right, down) {
    series.view.x += right;
    series.view.y += down;
  }

  // In steps of the window's own width, which suit any range of values. Upwards is brighter.
  function changeWindow(wider, darker) {
    if (!shown) return;
    const [low, high] = currentWindow(), usual = shown.window[1] - shown.window[0];
    const width = clamp((high - low) * Math.exp(wider / 200), usual / 1000, usual * 1000);
    const sign = shown.is_inverted !== series.view.isInverted ? -1 : 1;
    const level = (low + high) / 2 + (sign * darker * width) / 300;
    series.view.window = [level - width / 2, level + width / 2];
  }

  function usePreset(place) {
    if (shown?.unit === "HU") series.view.window = presets[place] ?? null;
  }

  const chooseNext = (step) => all[series.number + step] && choose(series.number + step);
  const KEYS = {
    arrowup: () => goTo(series.index - 1),
    arrowdown: () => goTo(series.index + 1),
    pageup: () => goTo(series.index - 10),
    pagedown: () => goTo(series.index + 10),
    home: () => goTo(0),
    end: () => goTo(series.count),
    arrowleft: () => chooseNext(-1),
    arrowright: () => chooseNext(1),
    "shift arrowup": () => pan(0, -40),
    "shift arrowdown": () => pan(0, 40),
    "shift arrowleft": () => pan(-40, 0),
    "shift arrowright": () => pan(40, 0),
    "+": () => zoom(1.25),
    "=": () => zoom(1.25),
    "-": () => zoom(0.8),
    w: () => changeWindow(0, -15),
    s: () => changeWindow(0, 15),
    a: () => changeWindow(-20, 0),
    d: () => changeWindow(20, 0),
    i: () => { series.view.isInverted = !series.view.isInverted; },
    c: () => { if (legend) part("[data-key=c]").ariaPressed = hasContours = !hasContours; },
    0: () => { series.view = freshView(); },
    ...Object.fromEntries([1, 2, 3, 4, 5].map((digit) => [digit, () => usePreset(digit - 1)])),
    "?": () => { part("[aria-controls]").ariaExpanded = !part("dl").toggleAttribute("hidden"); },
  };

  function listen() {
    const on = (target, type, act, options) => target.addEventListener(type, (event) => { act(event); redraw(); }, options);
    const place = (event) => ({ x: event.offsetX, y: event.offsetY });
    let turned = 0, last = null;

    // The panel keeps its keys, and so do the viewer's own menus.
    document.addEventListener("keydown", (event) => {
      const isOurs = event.target === document.body || (root.contains(event.target) && !event.target.matches("select"));
      const key = event.key?.toLowerCase(), act = (event.shiftKey && KEYS[`shift ${key}`]) || KEYS[key];
      const isSliders = event.target === slider && /^arrow(left|right)$/.test(key);
      if (!isOurs || isSliders || !act || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      act();
      redraw();
    });
    for (const button of root.querySelectorAll("[data-key]")) on(button, "click", KEYS[button.dataset.key]);
    const modes = root.querySelectorAll("[data-drag]");
    for (const button of modes) {
      on(button, "click", () => {
        dragging = button.dataset.drag;
        for (const other of modes) other.ariaPressed = other === button;
      });
    }
    on(seriesMenu, "change", () => choose(Number(seriesMenu.value)));
    on(presetMenu, "change", () => usePreset(presetMenu.selectedIndex - 1));
    on(slider, "input", () => goTo(slider.value - 1));
    on(canvas, "wheel", (event) => {
      event.preventDefault();
      const amount = event.deltaY * (event.deltaMode ? WHEEL_NOTCH : 1);
      if (event.ctrlKey || event.metaKey || series.count < 2) return zoom(Math.exp(-clamp(amount, -100, 100) / 500), place(event));
      turned += amount; // a touchpad sends many small steps
      if (Math.abs(turned) < WHEEL_NOTCH) return;
      goTo(series.index + Math.sign(turned));
      turned = 0;
    }, { passive: false });
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("pointerdown", (event) => {
      if (!event.isPrimary) return;
      canvas.setPointerCapture(event.pointerId);
      last = place(event);
    });
    canvas.addEventListener("lostpointercapture", () => { last = null; });
    canvas.addEventListener("pointerleave", () => { pointer = null; caption(); });
    canvas.addEventListener("pointermove", (event) => {
      if (!event.isPrimary) return;
      pointer = place(event);
      if (!last) return caption();
      const pans = dragging === "pan" || event.shiftKey || event.buttons !== 1;
      (pans ? pan : changeWindow)(pointer.x - last.x, pointer.y - last.y);
      last = pointer;
      redraw();
    });
    if (fold) on(fold, "toggle", () => choose(series.number));
    new ResizeObserver(redraw).observe(canvas);
  }

  async function start() {
    const found = await askJson("series");
    if (!found.series.length) return say("Nothing that came for this study is an image that can be shown.");
    all = found.series.map((one, number) => ({ ...one, number, index: one.is_volume ? one.count >> 1 : 0, view: freshView() }));
    presets = Object.values(found.presets);
    presetMenu.append(...Object.keys(found.presets).map((name) => new Option(name)));
    seriesMenu.append(...all.map((one) => new Option(all.length > 1 ? `${one.number + 1}/${all.length}: ${one.title}` : one.title, one.number)));
    seriesMenu.hidden = false;
    const own = all.find((one) => one.reports.includes(Number(root.dataset.report))) ?? all[0];
    choose(showsAnswer() && all.length > 1 ? (await askJson("answer")).series : own.number);
    listen();
  }

  start().catch((error) => say(error.message));
}
