// The address names the open layer. The filter, the order and a closed layer are kept in the history's entry.
const DEPTH_NOTES = {
  effect: "The outputs' SNR as each layer's error is added in turn, estimated from each one's share of the error. It drops where harm is done.",
  count: "How much of the loss has arisen by each layer, estimated from each one's share of the error. It rises where harm is done.",
  tensors: "The line is each tensor's SNR, and stays low once error has come in. The dots dip only where error is added. A dip that the outputs do not feel is harmless.",
  input: "The line is each tensor's SNR. A wrong input spoils every tensor after it, so a low SNR says nothing against a layer.",
};
const hasEffects = layers[0].effect !== null;
let opener; // where Esc returns to

const readName = (hash = location.hash) => new URLSearchParams(hash.slice(1)).get("layer");
const findNamed = () => byName.get(readName());
const remember = (more) => history.replaceState({ ...history.state, filter: byId("filter").value, order, ...more }, "");

function drawOverview() {
  const view = hasEffects ? document.querySelector("#views :checked").value : "tensors";
  const kind = view === "effect" && isCount ? "count" : verdict === "input" ? "input" : view;
  byId("depth-note").replaceChildren(DEPTH_NOTES[kind], element("span", { className: "hint" }, " Click to open a layer."));
  // The chart is drawn again on opening, which must wait until it has dealt with the click.
  const options = { showsEffect: view === "effect", chosen, good, open: (layer) => setTimeout(open, 0, layer, byId("depth")) };
  (kind === "count" ? drawLoss : drawDepth)(inGraphOrder, options);
}

function drawAll() {
  const opensItself = readName() === null && !history.state?.isClosed && !["ok", "input"].includes(verdict);
  chosen = opensItself ? layers[layers[0].showsAt ?? 0] : findNamed();
  if (stream) drawStream(stream, good);
  drawOverview();
  showLayer(chosen);
  if (chosen) showInGraph(chosen);
  showMissing(chosen ? null : readName());
  explainTerms();
}

function showMissing(name) {
  byId("missing").hidden = name === null;
  byId("missing-name").textContent = name;
  const reason = [...document.querySelectorAll("#left-out li")].find((item) => item.firstChild.textContent === name);
  byId("missing-why").replaceChildren(...(reason ? ["Left out: ", ...reason.cloneNode(true).childNodes] : ["The link may be to another run's report."]));
}

function follow() {
  drawAll();
  remember();
  if (readName() === null) return;
  byId(chosen ? "layer-title" : "missing").focus({ preventScroll: true });
  byId(chosen ? "layer" : "missing").scrollIntoView();
}

function open(layer, from = layer.row) {
  if (!byId("layer").contains(from)) opener = from;
  if (findNamed() !== layer) history.pushState(null, "", address(layer));
  follow();
}

function goTo(target) {
  const shown = target.isConnected ? target : byId("filter");
  shown.scrollIntoView({ block: "center", inline: "nearest" });
  shown.focus({ preventScroll: true });
}

function closeLayer() {
  if (!chosen && readName() === null) return;
  const isInside = byId("layer").contains(document.activeElement);
  const back = opener?.drawnPart ? chosen?.leaf.face : opener?.isConnected ? opener : chosen && showRow(chosen);
  history.pushState({ isClosed: true }, "", "#");
  opener = undefined;
  follow();
  if (isInside) goTo(back);
}

function setUpPrinting() {
  let closed = [];
  addEventListener("beforeprint", () => {
    closed = [...document.querySelectorAll("#verdict details:not([open]), #outputs details:not([open])")];
    for (const details of closed) details.open = true;
    document.documentElement.classList.add("printing");
    showRows(Infinity);
    const others = culprits.filter((layer) => layer !== chosen);
    byId("printed").replaceChildren(...others.map(copyLayer));
    drawAll();
  });
  addEventListener("afterprint", () => {
    for (const details of closed) details.open = false;
    document.documentElement.classList.remove("printing");
    byId("printed").replaceChildren();
    drawAll();
  });
}

setUpTable(open, remember);
setUpGraph();
setUpPrinting();
listSuspects();
byId("views").hidden = !hasEffects;
byId("views").addEventListener("change", () => [drawOverview(), explainTerms()]);
byId("to-table").addEventListener("click", () => goTo(showRow(chosen)));
byId("to-graph").hidden = byId("graph").hidden;
byId("to-graph").addEventListener("click", () => [showInGraph(chosen), goTo(chosen.leaf.face)]);
byId("close").addEventListener("click", closeLayer);
addEventListener("keydown", ({ key }) => key === "Escape" && closeLayer());
addEventListener("hashchange", follow);
addEventListener("click", (event) => {
  const from = event.target.closest("a[href]");
  const layer = from && byName.get(readName(from.getAttribute("href")));
  if (!layer || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  open(layer, from);
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);

byId("filter").value = history.state?.filter ?? "";
order = history.state?.order ?? order;
sortRows();
follow();
