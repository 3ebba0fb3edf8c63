"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const AXES = ["records", "steps", "epochs", "seconds"];
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8a8a8a", "#8e5fd3"];
const DASHES = ["", "6 3", "2 3"];
const BOX = { width: 400, height: 240, left: 52, right: 16, top: 10, bottom: 36 };
const SHAPES = ["svg", "path", "line", "text", "circle"];
const hidden = new Set();
let axis = 0;

// Strings among the children become text nodes, so nothing in the data is ever markup.
function make(tag, attributes = {}, ...children) {
  const element = SHAPES.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function stroke(run) {
  const dashes = DASHES[Math.floor(run / COLOURS.length) % DASHES.length];
  return { class: "curve", stroke: COLOURS[run % COLOURS.length], "stroke-dasharray": dashes };
}

function format(value) {
  if (typeof value !== "number") return value ?? "";
  const isWhole = Number.isInteger(value) || Math.abs(value) >= 100;
  if (isWhole) return Math.round(value).toLocaleString("en");
  return Math.abs(value) < 0.001 ? value.toExponential(2) : value.toFixed(4);
}

function tickText(value) {
  if (value !== 0 && Math.abs(value) < 0.001) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });
}

function scale(values, from, to) {
  let low = values.reduce((a, b) => Math.min(a, b));
  let high = values.reduce((a, b) => Math.max(a, b));
  if (high - low <= 1e-9 * Math.abs(high)) {
    const margin = Math.abs(high) / 10 || 1;
    [low, high] = [low - margin, high + margin];
  }
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 6);
  const first = Math.ceil(low / gap);
  const ticks = Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
  return { ticks, at: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

function chart(metric) {
  const lines = data.runs
    .map((each, run) => ({ run, points: (each.curves[metric] ?? []).filter((p) => p[axis] !== null) }))
    .filter(({ run, points }) => points.length && !hidden.has(run));
  const figure = make("figure", { "data-metric": metric }, make("h3", {}, metric));
  const caption = make("figcaption");
  if (!lines.length) {
    figure.append(make("figcaption", {}, `No run shown has ${AXES[axis]} for this.`));
    return figure;
  }
  const all = lines.flatMap((line) => line.points);
  const [floor, edge] = [BOX.height - BOX.bottom, BOX.width - BOX.right];
  const x = scale([0, ...all.map((point) => point[axis])], BOX.left, edge);
  const y = scale([...(metric.startsWith("perf/") ? [0] : []), ...all.map((p) => p[4])], floor, BOX.top);
  const svg = make("svg", { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", "aria-label": metric });
  const label = (text, left, top, anchor) => make("text", { x: left, y: top, "text-anchor": anchor }, text);
  for (const tick of y.ticks) {
    svg.append(make("line", { class: "grid", x1: BOX.left, x2: edge, y1: y.at(tick), y2: y.at(tick) }));
    svg.append(label(tickText(tick), BOX.left - 6, y.at(tick) + 4, "end"));
  }
  for (const tick of x.ticks) svg.append(label(tickText(tick), x.at(tick), floor + 16, "middle"));
  svg.append(label(AXES[axis], (BOX.left + edge) / 2, BOX.height - 4, "middle"));

  const marks = [];
  for (const { run, points } of lines) {
    const placed = points.map((point) => ({ run, point, cx: x.at(point[axis]), cy: y.at(point[4]) }));
    const d = "M" + placed.map(({ cx, cy }) => `${cx.toFixed(1)},${cy.toFixed(1)}`).join("L");
    svg.append(make("path", { ...stroke(run), d, "data-run": run }));
    for (const { cx, cy } of placed.length <= 30 ? placed : []) {
      svg.append(make("circle", { cx, cy, r: 2.2, fill: stroke(run).stroke, "data-run": run }));
    }
    marks.push(...placed);
  }
  svg.onpointermove = (event) => {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const distance = (mark) => Math.hypot(mark.cx - at.x, mark.cy - at.y);
    const { run, point } = marks.reduce((a, b) => (distance(a) <= distance(b) ? a : b));
    caption.textContent = `${format(point[4])} at ${format(point[axis])} ${AXES[axis]}: ${data.runs[run].label}`;
    highlight(run);
  };
  svg.onpointerleave = () => highlight(null);
  figure.append(svg, caption);
  return figure;
}

function highlight(run) {
  for (const shape of charts.querySelectorAll("[data-run]")) {
    shape.classList.toggle("dimmed", run !== null && Number(shape.dataset.run) !== run);
  }
}

function draw() {
  const rank = (name) => (name === data.metric ? -1 : name.startsWith("perf/") ? 2 : name === "lr" ? 1 : 0);
  const metrics = [...new Set(data.runs.flatMap((run) => Object.keys(run.curves)))];
  charts.replaceChildren(...metrics.sort((a, b) => rank(a) - rank(b)).map(chart));
  buttons.forEach((button, n) => button.setAttribute("aria-pressed", n === axis));
  const lacking = data.runs.filter((run) => Object.values(run.curves).some((c) => c[0][axis] === null));
  note.textContent = lacking.length ? ` ${lacking.length} run(s) have no epochs, and are not drawn.` : "";
}

function legend(run) {
  const box = make("input", { type: "checkbox", checked: "", "aria-label": data.runs[run].label });
  box.onchange = () => {
    box.checked ? hidden.delete(run) : hidden.add(run);
    draw();
  };
  const sample = make("svg", { width: 26, height: 10 }, make("path", { ...stroke(run), d: "M2,5H26" }));
  return make("td", {}, box, sample);
}

function table([headings, rows], withLegend) {
  const kind = (n) => ({ class: rows.some((row) => typeof row[n] === "number") ? "number" : "" });
  const head = make("tr", {}, ...headings.map((text, n) => make("th", kind(n), text)));
  if (withLegend) head.prepend(make("th"));
  const body = rows.map((cells, run) => {
    const row = make("tr", {}, ...cells.map((value, n) => make("td", kind(n), format(value))));
    if (withLegend) {
      row.prepend(legend(run));
      row.onpointerenter = () => highlight(run);
      row.onpointerleave = () => highlight(null);
    }
    return row;
  });
  return make("div", { class: "wide" }, make("table", {}, head, ...body));
}

function logged({ name, kind, steps, logged }) {
  const [view, caption] = [make("div"), make("span")];
  const last = steps.length - 1;
  const slider = make("input", { type: "range", max: last, value: last, "aria-label": `step of ${name}` });
  slider.oninput = () => {
    const [step, content] = steps[slider.value];
    caption.textContent = ` step ${format(step)}` + (logged > steps.length ? ` (media/ has all ${logged})` : "");
    if (kind === "image") view.replaceChildren(make("img", { src: `data:image/png;base64,${content}`, alt: name }));
    else view.replaceChildren(kind === "text" ? make("pre", {}, content) : table([content[0] ?? [], content.slice(1)]));
  };
  slider.oninput();
  return make("figure", { class: "media" }, make("h3", {}, name), make("p", {}, last ? slider : "", caption), view);
}

const charts = make("div", { id: "charts" });
const note = make("span");
const buttons = AXES.map((name, n) => {
  const button = make("button", {}, name === "seconds" ? "wall time" : name);
  button.onclick = () => {
    axis = n;
    draw();
  };
  return button;
});
const section = (title, ...content) => document.body.append(make("h2", {}, title), ...content);

document.title = data.title;
document.body.append(make("h1", {}, data.title), table(data.table, true));
document.body.append(...data.failures.map((text) => make("p", { class: "failure" }, text)));
if (data.repeats) section(`${data.metric} over seeds and folds`, table(data.repeats, false));
section("Curves", make("div", { id: "axes" }, "Against", ...buttons, note), charts);
if (data.details) {
  const { plan, picture, config, media } = data.details;
  if (media.length) section("Images, texts and tables", ...media.map(logged));
  const src = `data:image/png;base64,${picture}`;
  if (picture) section("The first batch, as augmented", make("img", { src, alt: "training images" }));
  section("Plan", make("pre", {}, plan.replace(/^Plan\n/, "")));
  section("Config", make("pre", {}, config));
}
draw();
