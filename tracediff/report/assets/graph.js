// The graph, as blocks that open. A block is a run of layers in graph order, so blocks never form a cycle.
// Each is laid out by itself and holds few parts, which keeps a click quick however large the model is.
const MOST_PARTS = 24;
const LEAST_MEMBERS = 3;
const MOST_NEIGHBOURS = 4;
const [BOX_HEIGHT, HEAD_HEIGHT, PADDING, LETTER_WIDTH, MOST_LETTERS] = [38, 26, 10, 7.3, 26];
const ZOOMS = [0.35, 0.5, 0.7, 1, 1.4];
let zoom = ZOOMS.indexOf(1);

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Exporters name a tensor, or else its node, after its module: /layer.3/fc/Gemm, or l3_fc.
function splitName({ tensor, node }) {
  const name = !tensor.includes("/") && node && (/\/.*\//.test(node) || /^\d+$/.test(tensor)) ? node : tensor;
  return name.replace(/_output_0$/, "").split(name.includes("/") ? /(?<=.\/)/ : /(?<=[._])/);
}

function makeBlock(label, parts, more) {
  const members = parts.flatMap((part) => part.members);
  const block = { label, parts, members, isOpen: false, ...more };
  for (const part of parts) part.parent = block;
  return block;
}

function makeLeaf(layer, level) {
  const isNamed = layer.path.length > level && level > 0 && layer.path[0].endsWith("/");
  return (layer.leaf = { label: isNamed ? layer.path.slice(level).join("") : layer.tensor.replace(/_output_0$/, ""), layer, members: [layer] });
}

// Neighbours with the same name at `level` make a block. It takes in any nameless layers between them.
function nest(members, level) {
  const runs = [];
  let named = -1;
  for (const layer of members) {
    const name = level < layer.path.length - 1 ? layer.path[level] : undefined;
    if (name !== undefined && runs[named]?.name === name) runs[named].members.push(...runs.splice(named + 1).map((run) => run.members[0]), layer);
    else runs.push({ name, members: [layer] });
    if (name !== undefined) named = runs.length - 1;
  }
  let parts = runs.flatMap((run) => {
    if (run.members.length < LEAST_MEMBERS) return run.members.map((layer) => makeLeaf(layer, level));
    const inner = nest(run.members, level + 1);
    const holdsNearlyAll = run.members.length > (level ? members.length - 1 : 0.8 * members.length);
    return holdsNearlyAll ? inner : [makeBlock(run.name.replace(/^\/|[/._]$/g, ""), inner)];
  });
  while (parts.length > MOST_PARTS) parts = joinNeighbours(parts);
  return parts;
}

function joinNeighbours(parts) {
  const count = Math.max(Math.ceil(parts.length / MOST_PARTS), Math.min(MOST_PARTS, Math.round(Math.sqrt(parts.length))));
  return Array.from({ length: count }, (_, place) => {
    const own = parts.slice(...[place, place + 1].map((at) => Math.round((at * parts.length) / count)));
    const ends = [own[0].ends?.[0] ?? own[0].label, own.at(-1).ends?.[1] ?? own.at(-1).label];
    // Names differ in their first number, which a cut through their middle would hide.
    const numbered = ends.map((end) => end.match(/[^/]*\d[^/]*/)?.[0] ?? end);
    const shown = numbered[0] === numbered[1] ? ends : numbered;
    return makeBlock(shown.map((end) => shorten(end, MOST_LETTERS / 2 - 2)).join(" to "), own, { ends });
  });
}

function shorten(text, most = MOST_LETTERS) {
  const half = Math.floor((most - 1) / 2);
  return text.length > most ? `${text.slice(0, half)}\u2026${text.slice(-half)}` : text;
}

for (const layer of layers) layer.path = splitName(layer);
const root = makeBlock("", nest(inGraphOrder, 0), { isOpen: true });
const hasShares = layers.some((layer) => layer.share);
const sumShares = ({ members }) => members.reduce((sum, layer) => sum + (layer.share ?? 0), 0);
const findHeat = (part) => 0.6 * Math.sqrt(Math.min(1, sumShares(part)));
const holdsCulprit = ({ members }) => members.some((layer) => layer.role === "culprit");
const describeShare = (part) => ((part.layer?.showsAt ?? null) === null ? percent(sumShares(part)) : `see #${layers[part.layer.showsAt].rank}`);

// Gives a box's two lines.
function describeBox(part) {
  const { layer, members } = part;
  const figure = hasShares ? describeShare(part) : layer && cellOf(layer, "SNR", " dB");
  const mark = `${holdsCulprit(part) ? "\u25B2 " : ""}${layer ? "" : part.isOpen ? "\u2212 " : "+ "}`;
  const what = layer ? shorten(layer.ops ?? layer.op ?? "tensor", 18) : `${members.length} layers`;
  const nan = members.some(beginsNaN) ? "NaN begins" : "";
  return [mark + shorten(part.label), [what, figure, nan].filter(Boolean).join(", ")];
}

function findEdges({ parts }) {
  const owners = new Map(parts.flatMap((part, place) => part.members.map((layer) => [layer, place])));
  const edges = new Set();
  for (const [layer, to] of owners) {
    for (const from of layer.reads.map((place) => owners.get(layers[place]))) {
      if (from !== undefined && from !== to) edges.add(`${from} ${to}`);
    }
  }
  return [...edges].map((edge) => edge.split(" "));
}

// Gives a part's size, and for an open block the places of its parts. The model runs rightwards, and a block downwards.
function layOut(part) {
  if (part.size) return part.size;
  const lines = describeBox(part);
  const letters = part.isOpen ? lines.join(" ").length : Math.max(lines[0].length, 0.9 * lines[1].length);
  const width = letters * LETTER_WIDTH + 2 * PADDING;
  if (!part.isOpen) return (part.size = { width, height: BOX_HEIGHT });
  const graph = new dagre.graphlib.Graph().setGraph({ rankdir: part === root ? "LR" : "TB", ranksep: 20, nodesep: 14, edgesep: 10, marginx: PADDING, marginy: PADDING });
  part.parts.forEach((inner, place) => graph.setNode(place, { width: layOut(inner).width, height: layOut(inner).height }));
  for (const [from, to] of (part.edges ??= findEdges(part))) graph.setEdge(from, to, {});
  dagre.layout(graph);
  const top = part === root ? 0 : HEAD_HEIGHT;
  return (part.size = { width: Math.max(width, graph.graph().width), height: graph.graph().height + top, graph, top });
}

function drawPart(part) {
  const { width, height, graph, top } = layOut(part);
  const [title, detail] = describeBox(part);
  const box = { width, height: graph ? HEAD_HEIGHT : height, rx: part.layer ? 3 : 8 };
  const face = [
    shape("title", {}, part.layer?.tensor ?? part.ends?.join(" to ") ?? part.label),
    shape("rect", { ...box, class: "face" }),
    shape("rect", { ...box, class: "heat", "fill-opacity": findHeat(part).toFixed(3) }),
    graph
      ? shape("text", { x: PADDING, y: 17 }, title, shape("tspan", { dx: 8, class: "detail" }, detail))
      : shape("text", { x: PADDING, y: 16 }, title, shape("tspan", { x: PADDING, dy: 15, class: "detail" }, detail)),
  ];
  const kind = `${part.layer ? "node" : "block"} ${holdsCulprit(part) ? "at-fault" : ""}`;
  part.face = part.layer
    ? shape("a", { class: kind, href: address(part.layer) }, ...face)
    : shape("g", { class: kind, role: "button", tabindex: 0, "aria-expanded": part.isOpen }, ...face);
  part.face.drawnPart = part;
  if (!graph) return part.face;
  const toPath = ({ points }) => `M${points.map(({ x, y }) => `${x} ${y}`).join("L")}`;
  const inside = shape("g", { transform: `translate(${(width - graph.graph().width) / 2} ${top})` },
    ...graph.edges().map((edge) => shape("path", { class: "edge", d: toPath(graph.edge(edge)), "marker-end": "url(#arrow)" })),
    ...part.parts.map((inner, place) => {
      const at = graph.node(place);
      return shape("g", { transform: `translate(${at.x - at.width / 2} ${at.y - at.height / 2})` }, drawPart(inner));
    }));
  return part === root ? inside : shape("g", {}, shape("rect", { class: "frame", width, height, rx: 8 }), part.face, inside);
}

function drawGraph() {
  const { width, height } = layOut(root);
  const sizes = { viewBox: `0 0 ${width} ${height}`, width: width * ZOOMS[zoom], height: height * ZOOMS[zoom] };
  for (const [name, value] of Object.entries(sizes)) byId("drawing").setAttribute(name, value);
  byId("parts").replaceChildren(drawPart(root));
  chosen?.leaf.face?.classList.add("chosen");
}

// Says whether anything changed.
function setOpen(block, isOpen) {
  if (block.isOpen === isOpen) return false;
  block.isOpen = isOpen;
  for (let part = block; part; part = part.parent) part.size = undefined;
  return true;
}

const openUpTo = ({ parent }) => Boolean(parent) && [setOpen(parent, true), openUpTo(parent)].includes(true);

function centre({ face }) {
  const [frame, box] = [byId("canvas"), face].map((shown) => shown.getBoundingClientRect());
  byId("canvas").scrollBy(box.x + box.width / 2 - frame.x - frame.width / 2, box.y + box.height / 2 - frame.y - frame.height / 2);
}

function showInGraph(layer) {
  if (openUpTo(layer.leaf)) drawGraph();
  layer.leaf.face.classList.add("chosen");
  centre(layer.leaf);
}

// The block stays under the pointer, as far as the frame can scroll.
function toggle(block) {
  const before = block.face.getBoundingClientRect();
  setOpen(block, !block.isOpen);
  drawGraph();
  const after = block.face.getBoundingClientRect();
  byId("canvas").scrollBy(after.x - before.x, after.y - before.y);
  block.face.focus({ preventScroll: true });
}

function closeAll(block = root) {
  for (const part of block.parts.filter((inner) => inner.parts)) {
    setOpen(part, false);
    closeAll(part);
  }
}

// The whole model in one line, since an open block can push the others out of the frame.
function drawStrip() {
  byId("strip").replaceChildren(...root.parts.map((part) => {
    const label = `${holdsCulprit(part) ? "\u25B2 " : ""}${shorten(part.label)} ${hasShares ? describeShare(part) : ""}`;
    const button = element("button", { onclick: () => centre(part) }, label);
    button.style.setProperty("--depth", `${100 * findHeat(part)}%`);
    return button;
  }));
}

function setUpGraph() {
  byId("graph").hidden = !layers.some((layer) => layer.reads.length);
  byId("by-share").hidden = !hasShares;
  const leaders = culprits.filter((layer) => layer.group[0] === undefined || layers[layer.group[0]] === layer);
  const neighbours = leaders.slice(0, 1).flatMap(({ reads, feeds }) => [reads, feeds].flatMap((side) => side.slice(0, MOST_NEIGHBOURS)));
  for (const layer of [...leaders, ...neighbours.map((place) => layers[place])]) openUpTo(layer.leaf);
  drawGraph();
  drawStrip();
  for (const type of ["click", "keydown"]) {
    byId("drawing").addEventListener(type, (event) => {
      const block = event.target.closest(".block")?.drawnPart;
      if (!block || (event.key && !["Enter", " "].includes(event.key))) return;
      event.preventDefault();
      toggle(block);
    });
  }
  const actions = { "close-all": () => closeAll(), smaller: () => (zoom = Math.max(0, zoom - 1)), larger: () => (zoom = Math.min(ZOOMS.length - 1, zoom + 1)) };
  for (const [id, act] of Object.entries(actions)) {
    byId(id).addEventListener("click", () => {
      act();
      drawGraph();
      if (chosen?.leaf.face?.isConnected) centre(chosen.leaf);
    });
  }
}
