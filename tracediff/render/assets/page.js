// Names are users' text: they reach the page only through textContent.
const byId = (id) => document.getElementById(id);
const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};
const decibels = (snr) => (snr === undefined ? undefined : `${snr.toFixed(1)} dB`);

const layers = JSON.parse(byId("data").textContent);
const body = byId("layers").tBodies[0];
const headers = [...byId("layers").tHead.rows[0].cells];
const FIELDS = {
  "#": "rank", tensor: "tensor", module: "module", op: "op", cosine: "cosine", MAE: "mae", SNR: "snr_db",
  baseline: "baseline_snr_db", own: "own_snr_db", impact: "impact_snr_db", share: "share", cause: "cause",
};
const WORST = { cosine: -Infinity, mae: Infinity }; // for a layer with no finite value
let chosen = layers[0];

function opener(layer, label) {
  return element("button", { className: layer.culprit ? "culprit" : "", title: layer.tensor, onclick: () => open(layer) }, label);
}

function showFacts(layer) {
  const facts = {
    rank: `${layer.rank} of ${layers.length}`,
    operator: layer.op,
    shape: layer.shape,
    "accumulated SNR": decibels(layer.snr_db),
    "own SNR": decibels(layer.own_snr_db),
    impact: decibels(layer.impact_snr_db),
    share: layer.share === undefined ? undefined : `${Math.round(100 * layer.share)}%`,
    baseline: decibels(layer.baseline_snr_db),
    cosine: layer.cosine?.toFixed(4),
    "largest error": layer.max_abs_error === undefined ? undefined : brief(layer.max_abs_error),
    "NaN or infinite": layer.non_finite || undefined,
    "worst channel": layer.worst_channel === undefined ? undefined : `${layer.worst_channel} (${decibels(layer.worst_channel_snr_db)})`,
  };
  const known = Object.entries(facts).filter(([, value]) => value !== undefined);
  byId("facts").replaceChildren(...known.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))));
  const sentences = [layer.evidence, layer.culprit ? layer.advice : "It is not named as a culprit."].filter(Boolean).join(" ");
  byId("finding").replaceChildren(...(layer.cause ? [element("strong", {}, `${layer.cause}: `), sentences] : []));
}

function showNeighbours(layer) {
  byId("neighbours").hidden = !layer.reads.length && !layer.feeds.length;
  for (const side of ["reads", "feeds"]) {
    const lines = layer[side].map((place) => layers[place]).map((other) =>
      element("div", {}, opener(other, other.tensor), element("span", { className: "quiet" }, ` ${other.op ?? ""}, ${decibels(other.snr_db)}`)));
    byId(side).replaceChildren(...(lines.length ? lines : [element("span", { className: "quiet" }, "No paired layer.")]));
  }
}

function showPlots({ plots, matched_by, candidate_tensor }) {
  const values = plots ? `Values are from the worst sample. ${plots.note}` : "For this layer's plots, run compare again and name it with --layer.";
  byId("note").textContent = `${values} Paired by ${matched_by} with ${candidate_tensor}.`;
  byId("plots").hidden = !plots;
  byId("where").hidden = !plots?.pictures.length;
  if (!plots) return;
  byId("maps").replaceChildren(...plots.pictures.map(({ source, caption }) =>
    element("figure", {}, element("img", { src: source, alt: caption }), element("figcaption", {}, caption))));
  for (const drawPlot of [drawScatter, drawHistograms, drawChannels]) drawPlot(plots);
}

function show(layer) {
  chosen = layer;
  for (const marked of document.querySelectorAll(".chosen")) marked.classList.remove("chosen");
  for (const marked of [layer.row, layer.tab]) marked?.classList.add("chosen");
  byId("layer").hidden = false;
  byId("layer-name").textContent = layer.tensor;
  showFacts(layer);
  showNeighbours(layer);
  showPlots(layer);
}

function open(layer) {
  show(layer);
  byId("layer").focus({ preventScroll: true });
  byId("layer").scrollIntoView({ block: "nearest" });
}

// What was not measured goes last, in either direction.
function sortBy(header) {
  const field = FIELDS[header.textContent];
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const collator = new Intl.Collator(undefined, { numeric: true });
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
  const key = (layer) => layer[field] ?? WORST[field];
  const measured = layers.filter((layer) => key(layer) !== undefined).sort((a, b) => sign * compare(key(a), key(b)));
  for (const other of headers) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  body.replaceChildren();
  body.append(...[...measured, ...layers.filter((layer) => key(layer) === undefined)].map((layer) => layer.row));
}

function filter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  for (const layer of layers) {
    const text = [layer.tensor, layer.node, layer.op, layer.cause].join(" ").toLowerCase();
    layer.row.hidden = !words.every((word) => text.includes(word));
  }
  byId("count").textContent = `${layers.filter((layer) => !layer.row.hidden).length} of ${layers.length}`;
}

function drawAll() {
  drawDepth(layers, open);
  show(chosen);
}

[...body.rows].forEach((row, place) => {
  const layer = Object.assign(layers[place], { row });
  Object.assign(row, { tabIndex: 0, onclick: () => open(layer), onkeydown: (event) => event.key === "Enter" && open(layer) });
  row.classList.toggle("culprit", layer.culprit);
  if (layer.plots) {
    layer.tab = opener(layer, `#${layer.rank} ${layer.cause ?? layer.op ?? ""}`);
    byId("suspects").append(layer.tab);
  }
});
for (const header of headers) header.onclick = () => sortBy(header);
headers[0].setAttribute("aria-sort", "ascending");
byId("filter").oninput = filter;
matchMedia("(prefers-color-scheme: dark)").onchange = drawAll;
filter();
drawAll();
