"use strict";

const IDENTICAL_DB = 200;
const CEILING_DB = 80; // or identical tensors would flatten every other point
const FLOOR_DB = -20;
const MOST_PERCENT = 200; // any error is huge beside a silent channel
const LEAST_PERCENT = 20; // so that a small error looks small

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const translucent = (name, alpha) => Chart.helpers.color(colour(name)).alpha(alpha).rgbString();
const brief = (value) => (Math.abs(value) >= 1e6 ? value.toExponential(2) : String(Number(value.toPrecision(4))));
const axis = (text, more) => ({ type: "linear", title: { display: true, text }, ticks: { callback: brief, includeBounds: false, maxRotation: 0 }, ...more });
const counter = (text, more) => axis(text, { ticks: { precision: 0, includeBounds: false, maxRotation: 0 }, ...more });
const ink = (name, more) => ({ borderColor: colour(name), backgroundColor: colour(name), ...more });
const line = (name, more) => ink(name, { showLine: true, borderWidth: 1.5, pointRadius: 0, pointStyle: "line", ...more });

function draw(id, type, datasets, { x, y, tooltip = { enabled: false }, plugins = [], ...options }) {
  Chart.getChart(id)?.destroy();
  Chart.defaults.color = colour("quiet");
  Chart.defaults.borderColor = colour("line");
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  const legend = { display: datasets.length > 1, align: "end", labels: { usePointStyle: true, boxHeight: 8 } };
  new Chart(id, {
    type,
    data: { datasets },
    plugins,
    options: { animation: false, maintainAspectRatio: false, scales: { x, y }, plugins: { legend, tooltip }, ...options },
  });
}

// Shades the chart above each of `levels`, so what is good is darker than what is borderline.
function goodBand(levels, end) {
  function beforeDraw({ ctx, chartArea: { left, top }, scales: { x, y } }) {
    const right = x.getPixelForValue(end);
    ctx.save();
    ctx.fillStyle = translucent("green", 0.08);
    for (const level of levels) ctx.fillRect(left, top, right - left, y.getPixelForValue(level) - top);
    Object.assign(ctx, { fillStyle: colour("green"), font: `600 12px ${Chart.defaults.font.family}`, textAlign: "left" });
    ctx.fillText(`good: ${levels.at(-1)} dB or more`, left + 8, y.getPixelForValue(levels.at(-1)) - 6);
    ctx.restore();
  }
  return { id: "good", beforeDraw };
}

// Marks `x` with a line and a few words, and may shade what follows.
function marker(x, text, shade = 0) {
  function afterDraw({ ctx, chartArea: { left, right, top, bottom, height }, scales }) {
    const at = scales.x.getPixelForValue(x);
    const isLate = at > (left + right) / 2;
    ctx.save();
    ctx.fillStyle = translucent("orange", shade);
    ctx.fillRect(at, top, right - at, height);
    Object.assign(ctx, { fillStyle: colour("orange"), font: `600 12px ${Chart.defaults.font.family}`, textAlign: isLate ? "right" : "left" });
    ctx.fillRect(at - 1, top, 2, height);
    ctx.fillText(text, at + (isLate ? -12 : 12), bottom - 16);
    ctx.restore();
  }
  return { id: "marker", afterDraw, x, text };
}

const culpritMarks = (label, data) => ink("orange", { label, data, pointStyle: "triangle", pointRadius: 8, pointHoverRadius: 10, borderColor: colour("text"), clip: false });

// Draws points that each have a `layer` and a `text`, in graph order. A click opens the layer.
function drawAlong(datasets, y, plugins, { chosen, open }) {
  if (chosen) {
    const data = [y.min, y.max].map((end) => ({ x: chosen.depth + 1, y: end, layer: chosen }));
    datasets.push(line("text", { label: "open layer", data, borderWidth: 1, borderDash: [3, 3] }));
  }
  draw("depth", "scatter", datasets, {
    x: counter("layer, from input to output", { min: 0.5, max: layers.length + 0.5 }),
    y,
    plugins,
    interaction: { mode: "nearest", intersect: false },
    onClick: (_, [hit]) => hit && open(datasets[hit.datasetIndex].data[hit.index].layer),
    tooltip: { callbacks: { title: ([item]) => item.raw.layer.tensor, label: ({ dataset, raw }) => [dataset.label, raw.text].filter(Boolean).join(": ") } },
  });
}

// For outputs that are counted, and so have no SNR.
function drawLoss(ordered, options) {
  const points = ordered.map((layer) => ({ x: layer.depth + 1, y: layer.effect, text: percent(layer.effect / 100), layer }));
  const datasets = [
    culpritMarks("culprit", points.filter(({ layer }) => layer.role === "culprit")),
    line("blue", { label: "the loss so far", data: points, borderWidth: 2, clip: false }),
  ];
  drawAlong(datasets.filter(({ data }) => data.length), axis("% of the loss", { min: 0, max: 100 }), [], options);
}

function drawDepth(ordered, { showsEffect, good, ...options }) {
  const main = (layer) => (showsEffect ? layer.effect : layer.snr_db);
  const ceiling = showsEffect ? 10 * Math.ceil(Math.max(40, ordered.at(-1).effect) / 10) + 20 : CEILING_DB;
  const clamped = (snr) => Math.max(FLOOR_DB, Math.min(ceiling, snr));
  const describe = (snr, layer) => (snr === -IDENTICAL_DB && (layers[layer.showsAt] ?? layer).non_finite ? "NaN or infinite" : `${snr.toFixed(1)} dB`);
  const points = (some, read) =>
    some.filter((layer) => read(layer) !== undefined).map((layer) => ({ x: layer.depth + 1, y: clamped(read(layer)), text: describe(read(layer), layer), layer }));
  // Shapes and indices are identical wherever they lie, and would make a comb of the line.
  const firstError = ordered.findIndex((layer) => layer.snr_db < CEILING_DB);
  const lined = ordered.filter((layer, place) => showsEffect || firstError < 0 || place < firstError || layer.snr_db < IDENTICAL_DB);
  const [finite, broken] = [false, true].map((hasNaN) => lined.filter((layer) => (!showsEffect && layer.non_finite > 0) === hasNaN));
  const tensors = showsEffect ? [] : finite;
  const origin = ordered.find((layer) => beginsNaN(layer) && verdict !== "ok");
  // A culprit whose own error is slight is one because the outputs feel it so much.
  const worstFigure = (layer) => Math.min(layer.own_snr_db ?? layer.snr_db, layer.impact_snr_db ?? Infinity);
  const blamed = points(ordered.filter((layer) => layer.role === "culprit"), (layer) => (showsEffect ? layer.effect : worstFigure(layers[layer.showsAt] ?? layer)));
  const datasets = [
    culpritMarks(showsEffect ? "culprit" : isCount ? "culprit: own SNR" : "culprit: own SNR or impact", blamed),
    line("blue", { label: showsEffect ? "the outputs" : "all error so far", data: points(finite, main), borderWidth: 2, pointRadius: layers.length > 1 ? 0 : 6, clip: false }),
    ink("quiet", { label: "own error", data: points(tensors, (layer) => layer.own_snr_db), pointRadius: layers.length > 400 ? 1.5 : 3, borderWidth: 0, clip: false }),
    ink("orange", { label: "NaN or infinite", data: points(broken, main), pointStyle: "crossRot", pointRadius: 4, clip: false }),
    line("green", { label: "baseline", data: points(tensors, (layer) => layer.baseline_snr_db), borderDash: [5, 4] }),
  ].filter((dataset) => dataset.data.length);
  const snrs = datasets.flatMap((dataset) => dataset.data.map((point) => point.y));
  const [min, max] = [10 * Math.floor(Math.min(0, ...snrs) / 10), 10 * Math.ceil(Math.max(50, ...snrs) / 10)];
  const label = (snr) => (snr === ceiling ? `\u2265 ${snr}` : snr !== FLOOR_DB ? snr : broken.length ? "NaN" : `\u2264 ${snr}`);
  // A culprit with a good SNR shows that this model needs a better one.
  const band = blamed.some(({ y }) => y >= good.at(-1)) ? [] : [goodBand(good, origin ? origin.depth + 1 : layers.length + 0.5)];
  const marks = origin ? [marker(origin.depth + 1, "NaN or infinity begins here", 0.12)] : [];
  drawAlong(datasets, axis("SNR, dB", { min, max, ticks: { callback: label } }), [...band, ...marks], options);
}

function drawStream({ curve, parts_at, steps }, good) {
  const points = (column) =>
    curve.filter((point) => point[column] !== null).map((point) => ({ x: point[0], y: Math.max(FLOOR_DB, Math.min(CEILING_DB, point[column])) }));
  const datasets = [
    line("blue", { label: "the stream", data: points(1), borderWidth: 2, pointRadius: curve.length > 1 ? 0 : 4, clip: false }),
    ink("quiet", { label: "one step alone", data: points(2), borderWidth: 0, clip: false }),
  ].filter(({ data }) => data.length);
  const end = Math.max(1, steps - 1);
  draw("curve", "scatter", datasets, {
    x: counter("step", { min: 0, max: end }),
    y: axis("SNR, dB", { suggestedMin: 0, suggestedMax: 50 }),
    plugins: [goodBand(good, end), ...(parts_at === null ? [] : [marker(parts_at, `They part at step ${parts_at}`)])],
    interaction: { mode: "nearest", intersect: false },
    tooltip: { callbacks: { label: ({ dataset, raw }) => `${dataset.label}, step ${raw.x}: ${raw.y.toFixed(1)} dB` } },
  });
}

function drawScatter({ scatter: [reference, candidate], broken }) {
  const ends = reference.length ? [Math.min(...reference), Math.max(...reference)] : [];
  const elements = reference.map((x, place) => ({ x, y: candidate[place] }));
  const [low, high] = [Math.min(0, ...ends, ...candidate), Math.max(0, ...ends, ...candidate)];
  const above = broken.map((x) => ({ x, y: high + ((high - low) / 6 || 1) }));
  draw("scatter", "scatter", [
    line("quiet", { label: "no error", data: ends.map((x) => ({ x, y: x })), borderDash: [5, 4] }),
    { label: "elements", data: elements, pointRadius: elements.length > 200 ? 2 : 4, borderWidth: 0, backgroundColor: translucent("blue", 0.5) },
    ink("orange", { label: "NaN or infinite, drawn on top", data: above, pointStyle: "crossRot", pointRadius: 6, borderWidth: 2 }),
  ].filter(({ data }) => data.length), { x: axis("reference"), y: axis("candidate"), events: [] });
}

function drawHistograms({ edges, counts, range, rangeLabel }) {
  const floor = 0.5; // where an empty bin lies on the logarithmic axis
  const top = 2 * Math.max(1, ...counts.flat());
  const outline = (bins) => [
    { x: edges[0], y: floor },
    ...bins.flatMap((count, bin) => [edges[bin], edges[bin + 1]].map((x) => ({ x, y: count || floor }))),
    { x: edges.at(-1), y: floor },
  ];
  const datasets = [
    line("orange", { label: "candidate", data: outline(counts[1]) }),
    line("blue", { label: "reference", data: outline(counts[0]), borderWidth: 0, fill: "start", pointStyle: "rect", backgroundColor: translucent("blue", 0.4) }),
  ];
  // A range far wider than the values would squeeze them into one line, so only its nearby ends are drawn.
  const span = edges.at(-1) - edges[0];
  const walls = (range ?? []).filter((x) => edges[0] - span / 2 <= x && x <= edges.at(-1) + span / 2);
  if (walls.length) {
    const data = walls.flatMap((x) => [{ x, y: floor }, { x, y: top }, { x, y: null }]);
    datasets.push(line("text", { label: rangeLabel, data, borderDash: [3, 3] }));
  }
  const [low, high] = [Math.min(edges[0], ...walls), Math.max(edges.at(-1), ...walls)];
  const beyond = range && walls.length < 2 ? ` (the range is wider: ${brief(range[0])} to ${brief(range[1])})` : "";
  const powers = { callback: (value) => (Number.isInteger(Math.log10(value)) ? brief(value) : null) };
  draw("histograms", "scatter", datasets, {
    x: axis(`value${beyond}`, { min: low - (high - low) / 30, max: high + (high - low) / 30 }),
    y: axis("elements", { type: "logarithmic", min: floor, max: top, ticks: powers }),
    events: [],
  });
}

function drawChannels({ channels, channelRun, brokenShares }) {
  const heights = brokenShares?.map((share) => 100 * share) ?? channels.map((snr) => Math.min(MOST_PERCENT, 100 * 10 ** (-snr / 20)));
  const data = heights.map((y, place) => ({ x: place * channelRun, y, snr: channels[place] }));
  const isCapped = data.some((bar) => bar.y === MOST_PERCENT);
  const title = brokenShares ? "NaN or infinite, % of the values" : `error, % of the signal${isCapped ? ` (up to ${MOST_PERCENT})` : ""}`;
  draw("channels", "bar", [ink(brokenShares ? "orange" : "blue", { data, categoryPercentage: 1, barPercentage: data.length > 64 ? 1 : 0.8 })], {
    x: counter(channelRun > 1 ? `channel (the worst of each ${channelRun})` : "channel", { grid: { display: false }, offset: false, min: -channelRun / 2, max: (data.length - 0.5) * channelRun }),
    y: axis(title, { suggestedMax: LEAST_PERCENT }),
    interaction: { mode: "nearest", axis: "x", intersect: false },
    tooltip: { callbacks: { title: ([item]) => `channel ${item.raw.x}`, label: ({ raw }) => (brokenShares ? `${brief(raw.y)}%` : `SNR ${raw.snr.toFixed(1)} dB`) } },
  });
}
