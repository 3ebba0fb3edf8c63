"use strict";
// Elements, numbers and tables.
const data = JSON.parse(document.getElementById("data").textContent);
const SHAPES = ["svg", "g", "path", "line", "text", "circle", "rect", "clipPath"];
const COLOURS = [
  "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8a8a8a", "#8e5fd3",
  "#e6195f", "#7a4a1e", "#a8c400", "#3a2fa0", "#00c9c0", "#8c0f45", "#ff9e8a", "#3d6b1f",
];

// Strings among the children become text nodes, so nothing in the data is ever markup.
function make(tag, attributes = {}, ...children) {
  const element = SHAPES.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

// Past the palette, hues a golden angle apart. In hex, which every SVG editor reads.
function colour(setting) {
  if (setting < COLOURS.length) return COLOURS[setting];
  const [hue, middle] = [setting * 2.39996, setting % 2 ? 100 : 150];
  const channel = (n) => Math.round(middle + 95 * Math.cos(hue + n * 2.0944));
  return "#" + [0, 1, 2].map((n) => channel(n).toString(16).padStart(2, "0")).join("");
}

function format(value) {
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  if (value && (size < 0.001 || size >= 1e9)) return value.toExponential(2);
  return Number.isInteger(value) || size >= 1000 ? Math.round(value).toLocaleString("en") : value.toFixed(4);
}

// `order` is [heading, sign], and `onsort` gets the next one. `decorate(row, n)` edits row n.
function table([headings, rows], { order, onsort, decorate, first } = {}) {
  const columns = [...headings.keys()].filter((n) => !onsort || rows.some((row) => (row[n] ?? "") !== ""));
  const kind = (n) => ({ class: rows.some((row) => typeof row[n] === "number") ? "number" : "" });
  const [by, sign] = [headings.indexOf(order?.[0]), order?.[1]];
  const head = columns.map((n) => {
    if (!onsort) return make("th", {}, headings[n]);
    const onclick = () => onsort([headings[n], n === by ? -sign : 1]);
    const sorted = n === by ? { "aria-sort": sign > 0 ? "ascending" : "descending" } : {};
    return make("th", { ...kind(n), ...sorted }, make("button", { onclick, id: `${onsort.name} ${n}` }, headings[n]));
  });
  const isMissing = (row) => [null, "", "NaN"].includes(row[by]);
  const compare = (a, b) =>
    isMissing(a) - isMissing(b) || sign * (a[by] - b[by] || String(a[by]).localeCompare(b[by]));
  const body = [...rows.keys()].sort((a, b) => (by < 0 ? 0 : compare(rows[a], rows[b]))).map((at) => {
    const row = make("tr", {}, ...columns.map((n) => make("td", kind(n), format(rows[at][n]))));
    decorate?.(row, at);
    return row;
  });
  return make("div", { class: "wide" }, make("table", {}, make("tr", {}, first ?? "", ...head), ...body));
}
