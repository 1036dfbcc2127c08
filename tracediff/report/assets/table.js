// The table of layers: sorting, filtering, and opening a row.
const body = byId("layers").tBodies[0];
const headers = [...byId("layers").tHead.rows[0].cells];
const ROLES = ["culprit", "contributor", undefined, "minor", "victim", "harmless"]; // the worst first
const KEYS = {
  "#": (layer) => layer.rank,
  tensor: (layer) => layer.tensor,
  module: (layer) => layer.module,
  op: (layer) => layer.op,
  cosine: (layer) => layer.cosine ?? -Infinity, // a layer with no finite value is the worst
  MAE: (layer) => layer.mae ?? Infinity,
  SNR: (layer) => layer.snr_db,
  baseline: (layer) => layer.baseline_snr_db,
  own: (layer) => layer.own_snr_db,
  impact: (layer) => layer.impact_snr_db,
  share: (layer) => layer.share,
  cause: (layer) => `${ROLES.indexOf(layer.role)} ${layer.cause ? `0${layer.cause}` : "1"}`,
};
const HIGH_IS_WORSE = ["MAE", "share"];
const DOUBLE_CLICK_MS = 400;
const MOST_LEFT_OUT = 5;
let order = { column: "#", isReversed: false };

// What was not measured goes last, in either direction.
function sortRows() {
  const key = KEYS[order.column];
  const sign = HIGH_IS_WORSE.includes(order.column) === order.isReversed ? 1 : -1;
  const collator = new Intl.Collator(undefined, { numeric: true });
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
  const measured = layers.filter((layer) => key(layer) !== undefined).sort((a, b) => sign * compare(key(a), key(b)));
  for (const header of headers) {
    header.removeAttribute("aria-sort");
    if (header.dataset.name === order.column) header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  }
  body.replaceChildren();
  body.append(...[...measured, ...layers.filter((layer) => key(layer) === undefined)].map((layer) => layer.row));
  byId("rows").scrollTop = 0;
}

function filterRows() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (...texts) => words.every((word) => texts.join(" ").toLowerCase().includes(word));
  for (const layer of layers) layer.row.hidden = !matches(layer.tensor, layer.node, layer.module, layer.op, layer.cause, layer.role);
  byId("count").textContent = `${layers.filter((layer) => !layer.row.hidden).length} of ${layers.length}`;
  const leftOut = words.length ? [...document.querySelectorAll("#left-out li")].filter((item) => matches(item.firstChild.textContent)) : [];
  const lines = leftOut.slice(0, MOST_LEFT_OUT).map((item) => element("li", {}, "Left out: ", ...item.cloneNode(true).childNodes));
  if (leftOut.length > lines.length) lines.push(element("li", {}, `And ${leftOut.length - lines.length} more, under the table.`));
  byId("elsewhere").replaceChildren(...lines);
}

function moveFrom(row, key) {
  const shown = [...body.rows].filter((other) => !other.hidden);
  const place = shown.indexOf(row);
  return shown[{ ArrowUp: place - 1, ArrowDown: place + 1, Home: 0, End: shown.length - 1 }[key]];
}

function setUpTable(open, onChange) {
  [...body.rows].forEach((row, place) => {
    const layer = Object.assign(layers[place], { row });
    Object.assign(row, { tabIndex: 0, className: layer.role ?? "" });
    row.classList.toggle("leader", layer.group[0] === place);
    // A click on a name may be the first of two that select it.
    row.addEventListener("click", ({ target }) => {
      const openUnlessSelecting = () => getSelection().isCollapsed && open(layer);
      if (target.matches(".tensor")) setTimeout(openUnlessSelecting, DOUBLE_CLICK_MS);
      else openUnlessSelecting();
    });
    row.addEventListener("keydown", (event) => {
      const next = moveFrom(row, event.key);
      if (!next && !["Enter", " "].includes(event.key)) return;
      event.preventDefault();
      if (next) next.focus();
      else open(layer);
    });
  });
  for (const header of headers) {
    header.addEventListener("click", () => {
      order = { column: header.dataset.name, isReversed: order.column === header.dataset.name && !order.isReversed };
      sortRows();
      onChange();
    });
  }
  byId("filter").addEventListener("input", () => {
    filterRows();
    onChange();
  });
}
