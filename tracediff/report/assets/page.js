// The address names the open layer. The filter and the order are kept in the history's entry.
const DEPTH_NOTES = {
  effect: "The outputs' SNR as each layer's error is added in turn, estimated from their shares. It drops where harm is done.",
  tensors: "The line stays low after a fault, and the dots dip only where error is added. A dip that the outputs do not feel is harmless.",
};
const hasEffects = layers[0].effect !== null;
let chosen;

const findNamed = () => byName.get(new URLSearchParams(location.hash.slice(1)).get("layer"));
const remember = () => history.replaceState({ filter: byId("filter").value, order }, "");

function drawOverview() {
  const view = hasEffects ? document.querySelector("#views :checked").value : "tensors";
  byId("depth-note").replaceChildren(DEPTH_NOTES[view], element("span", { className: "hint" }, " Click to open a layer."));
  // The chart is drawn again on opening, which must wait until it has dealt with the click.
  drawDepth(layers, { showsEffect: view === "effect", chosen, good, open: (layer) => setTimeout(open, 0, layer) });
}

function drawAll() {
  chosen = findNamed() ?? (isHealthy ? undefined : layers[0]);
  drawOverview();
  showLayer(chosen);
}

function follow() {
  drawAll();
  remember();
  if (!findNamed()) return;
  byId("layer-title").focus({ preventScroll: true });
  byId("layer").scrollIntoView();
}

function open(layer) {
  if (findNamed() !== layer) history.pushState(null, "", address(layer));
  follow();
}

function returnToTable() {
  const target = chosen.row.hidden ? byId("filter") : chosen.row;
  target.scrollIntoView({ block: "center" });
  target.focus();
}

function setUpPrinting() {
  let closed = [];
  addEventListener("beforeprint", () => {
    closed = [...document.querySelectorAll("#verdict details:not([open]), #outputs details:not([open])")];
    for (const details of closed) details.open = true;
    document.documentElement.classList.add("printing");
    drawAll();
  });
  addEventListener("afterprint", () => {
    for (const details of closed) details.open = false;
    document.documentElement.classList.remove("printing");
    drawAll();
  });
}

setUpTable(open, remember);
setUpPrinting();
listSuspects();
byId("views").hidden = !hasEffects;
byId("views").addEventListener("change", drawOverview);
byId("to-table").addEventListener("click", returnToTable);
byId("layer").addEventListener("keydown", ({ key }) => key === "Escape" && returnToTable());
addEventListener("hashchange", follow);
// A link to the open layer changes no address.
addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && follow());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);

byId("filter").value = history.state?.filter ?? "";
order = history.state?.order ?? order;
sortRows();
filterRows();
follow();
