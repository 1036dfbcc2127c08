// The table of layers: sorting, filtering, and opening a row.
const body = byId("layers").tBodies[0];
const headers = [...byId("layers").tHead.rows[0].cells];
const ROLES = ["culprit", "contributor", undefined, "minor", "victim", "harmless"]; // the worst first
const KEYS = {
  "#": (layer) => layer.rank,
  tensor: (layer) => layer.tensor,
  module: (layer) => layer.module,
  op: (layer) => layer.ops ?? layer.op,
  cosine: (layer) => (layer.non_finite ? -2 : layer.cosine ?? -2), // a layer with NaN is the worst
  MAE: (layer) => (layer.non_finite ? Number.MAX_VALUE : layer.mae ?? Number.MAX_VALUE),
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
const BATCH = 150; // rows; laying out thousands at once takes seconds
let sorted = layers;
let listed = layers; // those that the filter leaves, in order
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
  sorted = [...measured, ...layers.filter((layer) => key(layer) === undefined)];
  filterRows();
}

// Rows join the table as the reader nears them.
function showRows(count) {
  body.append(...listed.slice(body.rows.length, count).map((layer) => layer.row));
}

function showRow(layer) {
  showRows(listed.includes(layer) ? listed.indexOf(layer) + BATCH / 5 : 0);
  return layer.row;
}

function filterRows() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (...texts) => {
    const text = texts.join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  listed = sorted.filter((layer) => matches(...Object.values(layer.cells), layer.node, layer.cause, layer.role));
  body.replaceChildren();
  showRows(BATCH);
  byId("rows").scrollTop = 0;
  byId("count").textContent = `${listed.length} of ${layers.length}`;
  const leftOut = words.length ? [...document.querySelectorAll("#left-out li")].filter((item) => matches(item.firstChild.textContent)) : [];
  const lines = leftOut.slice(0, MOST_LEFT_OUT).map((item) => element("li", {}, "Left out: ", ...item.cloneNode(true).childNodes));
  if (leftOut.length > lines.length) lines.push(element("li", {}, `And ${leftOut.length - lines.length} more, under the table.`));
  byId("elsewhere").replaceChildren(...lines);
}

function moveFrom(layer, key) {
  const place = listed.indexOf(layer);
  return listed[{ ArrowUp: place - 1, ArrowDown: place + 1, Home: 0, End: listed.length - 1 }[key]];
}

function setUpTable(open, onChange) {
  [...body.rows].forEach((row, place) => {
    const cells = Object.fromEntries(headers.map((header, column) => [header.dataset.name, row.cells[column].textContent]));
    const layer = Object.assign(layers[place], { row, cells });
    Object.assign(row, { tabIndex: 0, className: layer.role ?? "" });
    row.classList.toggle("leader", layer.group[0] === place);
    // A click on a name may be the first of two that select it.
    row.addEventListener("click", ({ target }) => {
      const openUnlessSelecting = () => getSelection().isCollapsed && open(layer);
      if (target.matches(".tensor")) setTimeout(openUnlessSelecting, DOUBLE_CLICK_MS);
      else openUnlessSelecting();
    });
    row.addEventListener("keydown", (event) => {
      const next = moveFrom(layer, event.key);
      if (!next && !["Enter", " "].includes(event.key)) return;
      event.preventDefault();
      if (next) showRow(next).focus();
      else open(layer);
    });
  });
  body.replaceChildren();
  body.classList.remove("unread");
  byId("rows").addEventListener("scroll", ({ target }) => {
    if (target.scrollTop + 3 * target.clientHeight > target.scrollHeight) showRows(body.rows.length + BATCH);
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
