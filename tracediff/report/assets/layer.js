// One layer's detail. Names are users' text: they reach the page only through textContent.
const byId = (id) => document.getElementById(id);
const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);

const { layers, verdict, isCount, good, meanings, snrMeaning, causes, stream } = JSON.parse(byId("data").textContent);
const inGraphOrder = [...layers].sort((a, b) => a.depth - b.depth);
const culprits = layers.filter((layer) => layer.role === "culprit");
let chosen; // the open layer

// Gives a figure as the table writes it, or nothing if it was not measured.
function cellOf({ cells, figures, showsAt }, column, unit = "") {
  const text = (showsAt !== null && column in meanings ? figures[column]?.[0] : cells[column]) ?? "-";
  return text === "-" ? "" : text + (Number.isNaN(Number(text)) ? "" : unit);
}

// Without a replay, it begins in a layer whose inputs are finite.
const beginsNaN = ({ non_finite, own_snr_db, reads }) =>
  non_finite > 0 && (own_snr_db === undefined ? !reads.some((place) => layers[place].non_finite) : own_snr_db === -IDENTICAL_DB);

const byName = new Map(layers.map((layer) => [layer.tensor, layer]));
const address = (layer) => `#layer=${encodeURIComponent(layer.tensor).replaceAll("%2F", "/")}`;
const link = (layer, ...label) =>
  element("a", { href: address(layer), title: layer.tensor, className: layer.role ?? "" }, ...(label.length ? label : [layer.tensor]));

function showFinding({ finding, evidence, advice, inherits_from, showsAt }) {
  const source = layers[showsAt] ?? byName.get(inherits_from);
  const at = source ? finding.lastIndexOf(source.tensor) : -1;
  const parts = at < 0 ? [finding] : [finding.slice(0, at), link(source), finding.slice(at + source.tensor.length)];
  byId("finding").replaceChildren(element("strong", {}, ...parts), " ", evidence ?? "");
  byId("advice").textContent = advice;
}

function showFacts(layer) {
  const isFinite = !layer.non_finite;
  const facts = {
    rank: `${layer.rank} of ${layers.length}`,
    place: `layer ${layer.depth + 1}`,
    operator: cellOf(layer, "op"),
    shape: layer.shape,
    "NaN or infinite values": !isFinite && `${layer.non_finite.toLocaleString("en")} in all samples, ${beginsNaN(layer) ? "which begin here" : "inherited"}`,
    SNR: cellOf(layer, "SNR", " dB"),
    "own SNR": cellOf(layer, "own", " dB"),
    impact: cellOf(layer, "impact", " dB"),
    "share of the error": cellOf(layer, "share"),
    baseline: cellOf(layer, "baseline", " dB"),
    cosine: isFinite && cellOf(layer, "cosine"),
    MAE: isFinite && cellOf(layer, "MAE"),
    "largest error": isFinite && layer.max_abs_error !== undefined && brief(layer.max_abs_error),
    "worst channel": isFinite && layer.worst_channel !== undefined && `${layer.worst_channel} (${layer.worst_channel_snr_db.toFixed(1)} dB)`,
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  byId("facts").replaceChildren(...known.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))));
}

function showNeighbours(layer) {
  const withShare = (other) => (other.share === undefined ? "" : `share ${percent(other.share)}`);
  const withSnr = (other) => `${cellOf(other, "op")}, SNR ${cellOf(other, "SNR", " dB")}`;
  for (const [side, describe] of Object.entries({ group: withShare, reads: withSnr, feeds: withSnr })) {
    const others = layer[side].map((place) => layers[place]).filter((other) => other !== layer);
    byId(side).parentElement.hidden = !others.length;
    byId(side).replaceChildren(...others.map((other) =>
      element("div", {}, link(other), element("span", { className: "quiet" }, ` ${describe(other)}`))));
  }
}

function showPlots({ plots, pairing }) {
  const values = plots ? `Values are from the worst sample. ${plots.note}` : "For this layer's plots, run compare again and name it with --layer.";
  byId("note").textContent = `${values} ${pairing}`;
  byId("plots").hidden = !plots;
  byId("where").hidden = !plots?.pictures.length;
  if (!plots) return;
  byId("maps").replaceChildren(...plots.pictures.map(({ source, caption }) =>
    element("figure", {}, element("img", { src: source, alt: caption }), element("figcaption", {}, caption))));
  byId("channels-title").textContent = plots.brokenShares ? "NaN or infinity per channel" : "Error per channel, over all samples";
  for (const drawPlot of [drawScatter, drawHistograms, drawChannels]) drawPlot(plots);
}

function showLayer(layer) {
  for (const marked of [...document.querySelectorAll(".chosen"), ...layers.map(({ row }) => row)]) marked.classList.remove("chosen");
  byId("layer").hidden = !layer;
  if (!layer) return;
  for (const marked of [layer.row, layers[layer.group[0]]?.tab ?? layer.tab]) marked?.classList.add("chosen");
  byId("layer-name").textContent = layer.tensor;
  for (const showPart of [showFinding, showFacts, showNeighbours, showPlots]) showPart(layer);
}

// Copies a layer's detail for printing. A canvas does not take its picture with it.
function copyLayer(layer) {
  showLayer(layer);
  const copy = byId("layer").cloneNode(true);
  const drawn = byId("layer").querySelectorAll("canvas");
  if (layer.plots) copy.querySelectorAll("canvas").forEach((canvas, place) => canvas.getContext("2d").drawImage(drawn[place], 0, 0));
  for (const part of [copy, ...copy.querySelectorAll("[id]")]) part.removeAttribute("id");
  copy.querySelector(".terms").remove();
  return copy;
}

// One link for each fault, and for each other layer that has plots and may matter.
function listSuspects() {
  for (const layer of layers) {
    const isSuspect = layer.plots && !["ok", "input"].includes(verdict) && !["minor", "victim", "harmless"].includes(layer.role);
    if (verdict !== "input" && layer.group.length ? layers[layer.group[0]] === layer : isSuspect) {
      const count = layer.group.length > 1 ? ` (${layer.group.length} layers)` : "";
      layer.tab = link(layer, `#${layer.rank} `, element("span", { className: layer.cause ? "cause" : "op" }, layer.cause ?? layer.op ?? ""), count);
      byId("suspects").append(layer.tab);
    }
  }
}
