"use strict";

const CEILING_DB = 80; // identical tensors read 200 dB, which would flatten every other point
const FLOOR_DB = -40;
const MOST_PERCENT = 200; // any error is huge beside a silent channel

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const translucent = (name, alpha) => Chart.helpers.color(colour(name)).alpha(alpha).rgbString();
const brief = (value) => (Math.abs(value) >= 1e6 ? value.toExponential(2) : String(Number(value.toPrecision(4))));
const clamped = (snr) => Math.max(FLOOR_DB, Math.min(CEILING_DB, snr));
const axis = (text, more) => ({ type: "linear", title: { display: true, text }, ticks: { callback: brief, includeBounds: false, maxRotation: 0 }, ...more });
const counter = (text, more) => axis(text, { ticks: { precision: 0, includeBounds: false, maxRotation: 0 }, ...more });
const ink = (name, more) => ({ borderColor: colour(name), backgroundColor: colour(name), ...more });
const line = (name, more) => ink(name, { showLine: true, borderWidth: 1.5, pointRadius: 0, pointStyle: "line", ...more });

function snrAxis(values) {
  const isClamped = values.some((snr) => snr !== undefined && snr !== clamped(snr));
  return axis(isClamped ? `SNR, dB (held to ${FLOOR_DB} to ${CEILING_DB})` : "SNR, dB", { grace: "5%" });
}

function draw(id, type, datasets, { x, y, tooltip = { enabled: false }, ...options }) {
  Chart.getChart(id)?.destroy();
  Chart.defaults.color = colour("quiet");
  Chart.defaults.borderColor = colour("line");
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  const legend = { display: datasets.length > 1, align: "end", labels: { usePointStyle: true, boxHeight: 8 } };
  new Chart(id, {
    type,
    data: { datasets },
    options: { animation: false, maintainAspectRatio: false, scales: { x, y }, plugins: { legend, tooltip }, ...options },
  });
}

function drawDepth(layers, open) {
  const ordered = [...layers].sort((a, b) => a.depth - b.depth);
  const points = (some, read) =>
    some.filter((layer) => read(layer) !== undefined).map((layer) => ({ x: layer.depth, y: clamped(read(layer)), snr: read(layer), layer }));
  const radius = layers.length > 400 ? 1.5 : 3;
  const datasets = [
    ink("orange", {
      label: "culprit",
      data: points(ordered.filter((layer) => layer.culprit), (layer) => layer.own_snr_db ?? layer.snr_db),
      pointStyle: "triangle", pointRadius: 9, pointHoverRadius: 11, borderColor: colour("text"), clip: false,
    }),
    line("blue", { label: "accumulated", data: points(ordered, (layer) => layer.snr_db), borderWidth: 2, pointRadius: layers.length > 1 ? 0 : 6 }),
    ink("quiet", { label: "own", data: points(ordered, (layer) => layer.own_snr_db), pointRadius: radius, borderWidth: 0 }),
    line("green", { label: "baseline", data: points(ordered, (layer) => layer.baseline_snr_db), borderDash: [5, 4] }),
  ].filter((dataset) => dataset.data.length);
  draw("depth", "scatter", datasets, {
    x: counter("layer, in graph order", { min: -0.5, max: layers.length - 0.5 }),
    y: snrAxis(datasets.flatMap((dataset) => dataset.data.map((point) => point.snr))),
    interaction: { mode: "nearest", intersect: false },
    onClick: (_, [hit]) => hit && open(datasets[hit.datasetIndex].data[hit.index].layer),
    tooltip: {
      callbacks: {
        title: ([item]) => item.raw.layer.tensor,
        label: (item) => `${item.dataset.label}: ${item.raw.snr.toFixed(1)} dB`,
      },
    },
  });
}

function drawScatter({ scatter: [reference, candidate] }) {
  const ends = reference.length ? [Math.min(...reference), Math.max(...reference)] : [];
  const elements = reference.map((x, place) => ({ x, y: candidate[place] }));
  draw("scatter", "scatter", [
    line("quiet", { label: "no error", data: ends.map((x) => ({ x, y: x })), borderDash: [5, 4] }),
    { label: "elements", data: elements, pointRadius: elements.length > 200 ? 2 : 4, borderWidth: 0, backgroundColor: translucent("blue", 0.5) },
  ], { x: axis("reference"), y: axis("candidate"), events: [] });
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
  if (range) {
    const walls = range.flatMap((x) => [{ x, y: floor }, { x, y: top }, { x, y: null }]);
    datasets.push(line("text", { label: rangeLabel, data: walls, borderDash: [3, 3] }));
  }
  const ends = [edges[0], edges.at(-1), ...(range ?? [])];
  const [low, high] = [Math.min(...ends), Math.max(...ends)];
  const powers = { callback: (value) => (Number.isInteger(Math.log10(value)) ? brief(value) : null) };
  draw("histograms", "scatter", datasets, {
    x: axis("value", { min: low - (high - low) / 30, max: high + (high - low) / 30 }),
    y: axis("elements", { type: "logarithmic", min: floor, max: top, ticks: powers }),
    events: [],
  });
}

function drawChannels({ channels, channelRun }) {
  const percent = (snr) => Math.min(MOST_PERCENT, 100 * 10 ** (-snr / 20));
  const data = channels.map((snr, place) => ({ x: place * channelRun, y: percent(snr), snr }));
  const isCapped = data.some((bar) => bar.y === MOST_PERCENT);
  draw("channels", "bar", [ink("blue", { data, categoryPercentage: 1, barPercentage: data.length > 64 ? 1 : 0.8 })], {
    x: counter(channelRun > 1 ? `channel (the worst of each ${channelRun})` : "channel", { grid: { display: false }, offset: false, min: -channelRun / 2, max: (data.length - 0.5) * channelRun }),
    y: axis(`RMS error, % of signal${isCapped ? " (capped)" : ""}`),
    interaction: { mode: "nearest", axis: "x", intersect: false },
    tooltip: { callbacks: { title: ([item]) => `channel ${item.raw.x}`, label: (item) => `SNR ${item.raw.snr.toFixed(1)} dB` } },
  });
}
