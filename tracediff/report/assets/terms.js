// Each term is explained at the foot of the first section that uses it.
const VERDICTS = {
  ok: "the outputs agree on these samples",
  localized: "the loss comes from the few layers that are named",
  diffuse: "the loss is spread over many layers",
  input: "the mistake is in what the model was fed, and not in a layer",
  inconclusive: "the evidence is too weak to name a layer",
};
// The term, its meaning, and the pattern that finds it, unless that is the term itself.
const TERMS = [
  [verdict.toUpperCase(), VERDICTS[verdict], "."],
  ["SNR", snrMeaning.replace(/^SNR \((.*?)\) says/, "the $1. It says").replace(/\.$/, ""), "SNR|dB"],
  ["Tensor", "an array of values that one step of the model hands to the next", "tensors?"],
  ["Layer", "one operator (op), or a few that run as one, named after the tensor that it gives", "layers?"],
  ["Node", "one operator in the model's file", "nodes?"],
  ["In float", "in 32-bit floating point and not quantized, as in the reference"],
  ["Float16", "16-bit floating point, which keeps about three digits and ends at 65,504"],
  ["Token", "a word or part of one; here, the one that scores highest at a place in the text", "tokens?"],
  ["Weights", "the numbers that a layer learned in training, which the model's file stores"],
  ["Quantized", "stored as small integers. Their step, or scale, is the gap between two values that can be stored (levels), and their range runs from the lowest to the highest", "quantiz\\w+|step (of|is|\\d\\.\\d+)|levels?|scales?"],
  ["State", "what a streaming model hands from each step to the next"],
  ["Calibration", "the choice of each range, from example inputs", "calibrat\\w+"],
  ["Mask", "for attention, a hugely negative number that is added to the scores to be ignored; as an output, a class for each pixel", "masks?"],
  ["NaN", "not a number, as from 0/0. It and infinity (inf) spoil all that is computed from them"],
  ["Epsilon", "a tiny constant that keeps a division from meeting zero"],
  ["Near tie", "a choice so close in the reference that any rounding may change it", "near ties?"],
  ["IoU", "the area that two boxes or regions share, over the area that they cover"],
  ["Agreement", "how many of the reference's answers the candidate gives too"],
  ["Channel", "one feature of a tensor, such as a colour of a picture", "channels?"],
  ["Culprit", "a layer that causes the loss, marked \u25B2", "culprits?"],
  ["Victim", "a layer that only inherits its error, and needs no mending"],
  ["Minor", "its error matters only together with many others"],
  ["Harmless", "its error is too small to matter"],
  ...Object.entries(meanings).filter(([term]) => term !== "SNR").map(([term, meaning]) => [term[0].toUpperCase() + term.slice(1), meaning, term === "share" ? "column: share|shares? of the (outputs' )?error" : term === "own" ? "column: own|own (SNR|error)" : term]),
  ...Object.entries(causes).map(([code, meaning]) => [`Cause \u201C${code}\u201D`, meaning, `cause: ${code}`]),
].map(([term, meaning, pattern = term]) => ({ term, meaning, pattern: new RegExp(`\\b(${pattern})\\b`, "i") }));

// Reads what is shown, without users' names.
function readWords(node) {
  if (node.nodeType === Node.TEXT_NODE) return node.data;
  if (node.matches("[hidden], .terms, noscript, svg, #strip, code, pre, a[href]:not(#suspects a), td:not(.words), .tensor, .output, .module, .op")) return "";
  if (node.matches("canvas")) return Chart.getChart(node)?.data.datasets.map(({ label }) => label).join(" ") ?? "";
  if (node === body) return [...new Set(layers.map((layer) => `cause: ${cellOf(layer, "cause")} ${cellOf(layer, "SNR").replace(/[-\d.]/g, "")}`))].join(" ");
  return (node.matches(".cause") ? "cause: " : node.matches("th") ? `column: ${node.textContent} ` : "") + [...node.childNodes].map(readWords).join(" ");
}

function explainTerms() {
  let left = TERMS;
  for (const section of document.querySelectorAll("main > section:not([hidden]):has(> .terms)")) {
    const words = readWords(section);
    const used = left.filter(({ pattern }) => pattern.test(words));
    left = left.filter((entry) => !used.includes(entry));
    section.querySelector(".terms").replaceChildren(...used.flatMap(({ term, meaning }) => [element("dfn", {}, term), `: ${meaning}. `]));
  }
}
