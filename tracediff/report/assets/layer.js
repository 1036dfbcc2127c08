// One layer's detail. Names are users' text: they reach the page only through textContent.
const byId = (id) => document.getElementById(id);
const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};
const decibels = (snr) => (snr === undefined ? undefined : `${snr.toFixed(1)} dB`);

const { layers, isHealthy, good } = JSON.parse(byId("data").textContent);
const byName = new Map(layers.map((layer) => [layer.tensor, layer]));
const address = (layer) => `#layer=${encodeURIComponent(layer.tensor).replaceAll("%2F", "/")}`;
const link = (layer, label = layer.tensor) =>
  element("a", { href: address(layer), title: layer.tensor, className: layer.role ?? "" }, label);

function showFinding({ finding, evidence, advice, inherits_from }) {
  const source = byName.get(inherits_from);
  const at = source ? finding.lastIndexOf(source.tensor) : -1;
  const parts = at < 0 ? [finding] : [finding.slice(0, at), link(source), finding.slice(at + source.tensor.length)];
  byId("finding").replaceChildren(element("strong", {}, ...parts), " ", evidence ?? "");
  byId("advice").textContent = advice;
}

function showFacts(layer) {
  const optional = (value, format) => (value === undefined ? undefined : format(value));
  const facts = {
    rank: `${layer.rank} of ${layers.length}`,
    operator: layer.op,
    shape: layer.shape,
    SNR: decibels(layer.snr_db),
    "own SNR": decibels(layer.own_snr_db),
    impact: decibels(layer.impact_snr_db),
    share: optional(layer.share, (share) => `${Math.round(100 * share)}%`),
    baseline: decibels(layer.baseline_snr_db),
    cosine: layer.cosine?.toFixed(4),
    MAE: optional(layer.mae, (mae) => String(Number(mae.toPrecision(3)))),
    "largest error": optional(layer.max_abs_error, brief),
    "NaN or infinite": layer.non_finite || undefined,
    "worst channel": optional(layer.worst_channel, (channel) => `${channel} (${decibels(layer.worst_channel_snr_db)})`),
  };
  const known = Object.entries(facts).filter(([, value]) => value !== undefined);
  byId("facts").replaceChildren(...known.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))));
}

function showNeighbours(layer) {
  const withShare = (other) => (other.share === undefined ? "" : `share ${Math.round(100 * other.share)}%`);
  const withSnr = (other) => `${other.op ?? ""}, SNR ${decibels(other.snr_db)}`;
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
  for (const drawPlot of [drawScatter, drawHistograms, drawChannels]) drawPlot(plots);
}

function showLayer(layer) {
  for (const marked of document.querySelectorAll(".chosen")) marked.classList.remove("chosen");
  byId("layer").hidden = !layer;
  if (!layer) return;
  for (const marked of [layer.row, layers[layer.group[0]]?.tab ?? layer.tab]) marked?.classList.add("chosen");
  byId("layer-name").textContent = layer.tensor;
  for (const showPart of [showFinding, showFacts, showNeighbours, showPlots]) showPart(layer);
}

// One link for each fault, and for each other layer that has plots and may matter.
function listSuspects() {
  for (const layer of layers) {
    const isSuspect = layer.plots && !isHealthy && !["minor", "victim", "harmless"].includes(layer.role);
    if (layer.group.length ? layers[layer.group[0]] === layer : isSuspect) {
      const count = layer.group.length > 1 ? ` (${layer.group.length} layers)` : "";
      layer.tab = link(layer, `#${layer.rank} ${layer.cause ?? layer.op ?? ""}${count}`);
      byId("suspects").append(layer.tab);
    }
  }
}
