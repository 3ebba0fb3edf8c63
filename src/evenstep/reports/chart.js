// One metric's chart. A run's point is [...axes, value, rows averaged].
const AXES = ["records", "steps", "epochs", "seconds", "tokens", "FLOPs"];
const [STEP, VALUE, ROWS] = [1, AXES.length, AXES.length + 1];
const BOX = { width: 400, height: 250, left: 62, right: 384, top: 10, bottom: 210 };
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const mean = (values) => values.reduce((a, b) => a + b) / values.length;
const exact = (value) => String(Number(value.toPrecision(7)));
const BAND = "A line is the mean over seeds, and its band one standard deviation each way.";
let clips = 0;

// Gives the run's point at each of a rising series of steps, or null where it has none.
function follower(points) {
  let at = 0;
  return (step) => {
    while (at < points.length && points[at][STEP] < step) at += 1;
    const [a, b] = [points[at - 1], points[at]];
    if (b?.[STEP] === step) return b;
    if (!a || !b) return null;
    const share = (step - a[STEP]) / (b[STEP] - a[STEP]);
    return b.map((value, n) => (n === ROWS ? value : a[n] + share * (value - a[n])));
  };
}

function averaged(runs, axis) {
  const longest = runs.reduce((a, b) => (b.points.at(-1)[STEP] > a.points.at(-1)[STEP] ? b : a));
  const followers = runs.map((run) => follower(run.points));
  return longest.points.map((point) => {
    const found = followers.map((follow) => follow(point[STEP])).filter(Boolean);
    const y = mean(found.map((each) => each[VALUE]));
    const squares = found.reduce((sum, each) => sum + (each[VALUE] - y) ** 2, 0);
    const spread = found.length > 1 ? Math.sqrt(squares / (found.length - 1)) : 0;
    return { x: mean(found.map((each) => each[axis])), y, spread, runs: found.length, rows: point[ROWS] };
  });
}

// A line for each setting or for each of its runs, and a dashed one for each run that failed.
function linesOf(runs, axis, eachRun) {
  const lines = [];
  data.settings.forEach((label, setting) => {
    const own = runs.filter((run) => run.setting === setting);
    const sound = own.filter((run) => !run.failed);
    if (eachRun) lines.push(...sound.map((run) => ({ setting, label: run.label, points: averaged([run], axis) })));
    else if (sound.length) lines.push({ setting, label, points: averaged(sound, axis) });
    for (const run of own.filter((each) => each.failed)) {
      lines.push({ setting, label: `${run.label} (failed)`, failed: true, points: averaged([run], axis) });
    }
  });
  return lines;
}

// The runs that get over ten times as bad as most do, and would flatten the rest.
function outliers(runs, metric) {
  if (metric === "lr" || metric.startsWith("perf/")) return [];
  const isLoss = metric.endsWith("grad_norm") || data.views.find((v) => v.metric === metric).mode === "min";
  const badness = (run) => run.points.map((point) => (isLoss ? point[VALUE] : -point[VALUE]));
  const middle = (values) => values.sort((a, b) => a - b)[(values.length - 1) >> 1];
  const [worst, best] = [most, least].map((end) => middle(runs.map((run) => end(badness(run)))));
  const fence = worst + 10 * Math.max(worst - best, Math.abs(worst));
  return fence > worst ? runs.filter((run) => most(badness(run)) > fence) : [];
}

function scale(values, from, to, isLog = false, padding = 0) {
  const place = isLog ? (value) => Math.log10(Math.max(value, 1e-300)) : (value) => value;
  let [low, high] = [least(values), most(values)].map(place);
  const isFlat = high - low <= 1e-9 * Math.abs(high);
  const margin = isFlat ? Math.abs(high) / 10 || 1 : (high - low) * padding;
  [low, high] = [low - margin, high + margin];
  let ticks = isLog ? roundNumbers(10 ** low, 10 ** high) : roundNumbers(low, high);
  if (isLog && high - low > 3) ticks = roundNumbers(low, high).filter(Number.isInteger).map((n) => 10 ** n);
  else if (isLog && high - low > 1) {
    const near = [0, 1, 2, 3].flatMap((n) => [1, 2, 5].map((factor) => factor * 10 ** (Math.floor(low) + n)));
    ticks = near.filter((tick) => low <= place(tick) && place(tick) <= high);
  }
  const at = (value) => from + ((place(value) - low) / (high - low)) * (to - from);
  return { ticks, at: (value) => Math.min(Math.max(at(value), -1e5), 1e5) };
}

function roundNumbers(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = power * ([1, 2, 5].find((factor) => (high - low) / (power * factor) <= 6) ?? 10);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

function tickText(value) {
  const size = Math.abs(value);
  if (value && (size < 0.001 || size >= 1e9)) return Number(value.toPrecision(4)).toExponential();
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 5 });
}

const words = (text, x, y, anchor, more = {}) =>
  make("text", { x, y, "text-anchor": anchor, fill: "currentColor", ...more }, text);
const pen = (line) => ({
  fill: "none",
  stroke: colour(line.setting),
  "stroke-width": 1.6,
  "stroke-linejoin": "round",
  "stroke-dasharray": line.failed ? "4 3" : "none",
});

// Styled by attributes alone, so that it looks the same once saved.
function drawing(metric, axis, lines, x, y) {
  const { width, height, left, right, top, bottom } = BOX;
  const svg = make("svg", { viewBox: `0 0 ${width} ${height}`, "font-size": 11, "font-family": "Helvetica, Arial, sans-serif" });
  for (const tick of y.ticks) {
    const at = y.at(tick);
    svg.append(make("line", { stroke: "#888", "stroke-opacity": 0.25, x1: left, x2: right, y1: at, y2: at }));
    svg.append(words(tickText(tick), left - 6, at + 4, "end"));
  }
  for (const tick of x.ticks) svg.append(words(tickText(tick), x.at(tick), bottom + 16, "middle"));
  svg.append(make("path", { d: `M${left},${top}V${bottom}H${right}`, fill: "none", stroke: "#888" }));
  svg.append(words(axis, (left + right) / 2, height - 5, "middle"));
  svg.append(words(metric, -(top + bottom) / 2, 11, "middle", { transform: "rotate(-90)" }));

  const area = make("rect", { x: left, y: top, width: width - left, height: bottom - top });
  const plot = make("g", { "clip-path": `url(#clip${++clips})` });
  svg.append(make("clipPath", { id: `clip${clips}` }, area), plot);
  for (const line of lines) {
    const trace = (side) => line.points.map((p) => `${x.at(p.x).toFixed(1)},${y.at(p.y + side * p.spread).toFixed(1)}`);
    const [group, fill] = [make("g", line.hasDots ? {} : { "data-setting": line.setting }), colour(line.setting)];
    if (line.points.some((point) => point.runs > 1)) {
      const d = `M${[...trace(1), ...trace(-1).reverse()].join("L")}Z`;
      group.append(make("path", { class: "band", d, fill, "fill-opacity": 0.16 }));
    }
    group.append(make("path", { class: "curve", d: `M${trace(0).join("L")}`, ...pen(line) }));
    if (line.points.length <= (line.hasDots ? 40 : 3)) {
      group.append(...line.points.map((p) => make("circle", { cx: x.at(p.x), cy: y.at(p.y), r: 2.5, fill })));
    }
    plot.append(group);
  }
  return svg;
}

// A dashed line at each of a run's marked steps. A mark is [metric, step, text].
function addMarks(svg, metric, axis, runs, x) {
  const texts = [];
  for (const run of runs) {
    const follow = follower([[...AXES.map(() => 0), 0, 1], ...run.points]);
    for (const [, step, text] of run.marks.filter((mark) => mark[0] === metric)) {
      const at = x.at((follow(step) ?? run.points.at(-1))[axis]);
      const d = `M${at},${BOX.bottom}V${BOX.top}m0,0l-3,-6h6z`;
      const own = { class: "mark", "data-setting": run.setting, d, "stroke-width": 1, "stroke-dasharray": "2 2" };
      svg.append(make("path", { ...pen(run), ...own, fill: colour(run.setting) }));
      texts.push(`${text}.`);
    }
  }
  return texts.length > 3 ? [...texts.slice(0, 3), `${texts.length - 3} more are marked.`] : texts;
}

// Lines of at most so many characters, broken at spaces where there are any.
const wrapped = (text, most) => text.match(new RegExp(`\\S.{0,${most - 1}}(?=\\s|$)|\\S{1,${most}}`, "gsu")) ?? [""];

function save(svg, metric, lines) {
  const width = BOX.width;
  let top = BOX.height + 12;
  function write(text, left) {
    for (const part of wrapped(text, Math.floor((width - left) / 6.6))) {
      svg.append(words(part, left, top, "start"));
      top += 14;
    }
  }
  for (const line of lines) {
    svg.append(make("path", { d: `M10,${top - 4}h20`, ...pen(line) }));
    write(line.label, 36);
  }
  if (svg.querySelector(".band")) write(BAND, 10);
  const height = top - 6;
  const paper = { viewBox: `0 0 ${width} ${height}`, width, height, color: "black" };
  for (const [name, value] of Object.entries(paper)) svg.setAttribute(name, value);
  // XML has no way to write these characters.
  const text = new XMLSerializer().serializeToString(svg).replace(/[\0-\x08\v\f\x0e-\x1f\ufffe\uffff]/g, "\ufffd");
  const file = new Blob([text], { type: "image/svg+xml" });
  make("a", { href: URL.createObjectURL(file), download: `${metric.replace(/\W+/g, "-")}.svg` }).click();
}

function addReadout(svg, caption, metric, axis, lines, x, y) {
  const marker = make("circle", { class: "marker", r: 4, stroke: "currentColor", visibility: "hidden" });
  let [row, column] = [0, 0];
  function show() {
    const line = lines[row];
    const point = line.points[(column = Math.min(Math.max(column, 0), line.points.length - 1))];
    const parts = [`${exact(point.y)} at ${exact(point.x)} ${axis}`];
    if (point.runs > 1) parts.push(`the mean of ${point.runs} runs, with std ${exact(point.spread)}`);
    if (point.rows > 1) parts.push(`averaged over ${point.rows} rows`);
    caption.textContent = `${parts.join(", ")}: ${line.label}`;
    const cy = Math.min(Math.max(y.at(point.y), BOX.top), BOX.bottom);
    const own = { cx: x.at(point.x), cy, fill: colour(line.setting), visibility: "visible" };
    for (const [name, value] of Object.entries(own)) marker.setAttribute(name, value);
  }
  svg.onpointerdown = svg.onpointermove = (event) => {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    let nearest = Infinity;
    lines.forEach((line, n) => line.points.forEach((point, k) => {
      const distance = Math.hypot(x.at(point.x) - at.x, y.at(point.y) - at.y);
      if (distance < nearest) [nearest, row, column] = [distance, n, k];
    }));
    show();
  };
  svg.onkeydown = (event) => {
    const across = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    const down = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!across && !down) return;
    event.preventDefault();
    [row, column] = [(row + (down ?? 0) + lines.length) % lines.length, column + (across ?? 0)];
    show();
  };
  svg.onfocus = show;
  svg.append(marker);
  svg.setAttribute("tabindex", 0);
  svg.setAttribute("aria-label", `${metric}. The arrow keys read its points.`);
}

function chart(metric, { axis, isLog, hidden, eachRun }) {
  const fits = (point) => point[axis] !== null && (!isLog || point[VALUE] > 0);
  const shown = data.runs.filter((run) => !hidden.includes(run.setting) && Object.hasOwn(run.curves, metric));
  const runs = shown.map((run) => ({ ...run, points: run.curves[metric].filter(fits) })).filter((run) => run.points.length);
  const [heading, caption] = [make("h3", {}, metric), make("figcaption", { "aria-live": "polite" })];
  const figure = make("figure", { "data-metric": metric }, heading);
  const notes = [];
  if (shown.some((run) => !run.curves[metric].every(fits))) {
    notes.push(isLog ? `Points with no ${AXES[axis]}, or not above 0, are left out.` : `Runs with no ${AXES[axis]} are left out.`);
  }
  if (!runs.length) {
    figure.append(make("div", { class: "note" }, "Nothing to draw. ", ...notes));
    return figure;
  }
  const [lines, wild] = [linesOf(runs, axis, eachRun), isLog ? [] : outliers(runs, metric)];
  if (wild.length) notes.push(`${wild.length} run(s) leave the chart. The log scale shows them.`);
  const values = runs.filter((run) => !wild.includes(run)).flatMap((run) => run.points.map((p) => p[VALUE]));
  if (metric.startsWith("perf/") && !isLog) values.push(0);
  const starts = metric.endsWith(", each step") ? lines.map((line) => line.points[0].x) : [0];
  const x = scale([...starts, ...lines.map((line) => most(line.points.map((p) => p.x)))], BOX.left, BOX.right);
  const y = scale(values, BOX.bottom, BOX.top, isLog, 0.04);
  const svg = drawing(metric, AXES[axis], lines, x, y);
  notes.push(...addMarks(svg, metric, axis, runs, x));
  addReadout(svg, caption, metric, AXES[axis], lines, x, y);
  heading.append(make("button", { onclick: () => save(drawing(metric, AXES[axis], lines, x, y), metric, lines) }, "Save SVG"));
  figure.append(svg, make("div", { class: "note" }, notes.join(" ")), caption);
  return figure;
}

// Lines of { x, y } against a logarithmic x. `mark` is an x to draw a dashed line at.
function plot({ title, x: across, y: up, lines: given, mark }, isLog, hidden = []) {
  const fits = (point) => !hidden.includes(point.setting) && (!isLog || point.y > 0);
  const filled = (line) => line.points.filter(fits).map((point) => ({ spread: 0, ...point }));
  const all = given.map((line, setting) => ({ label: line.label, setting, hasDots: true, points: filled(line) }));
  const lines = all.filter((line) => line.points.length);
  const points = lines.flatMap((line) => line.points);
  if (!points.length) return "";
  const x = scale(points.map((point) => point.x), BOX.left, BOX.right, true, 0.04);
  const y = scale(points.map((point) => point.y), BOX.bottom, BOX.top, isLog, 0.04);
  function drawn() {
    const svg = drawing(up, across, lines, x, y);
    if (mark) svg.append(make("path", { class: "mark", d: `M${x.at(mark)},${BOX.bottom}V${BOX.top}`, ...pen({ setting: 3, failed: true }) }));
    return svg;
  }
  const [svg, caption] = [drawn(), make("figcaption", { "aria-live": "polite" })];
  addReadout(svg, caption, up, across, lines, x, y);
  const sample = (line) => make("svg", { width: 20, height: 8 }, make("path", { ...pen(line), "stroke-width": 3, d: "M0,4H20" }));
  const legend = make("div", { class: "note legend" }, ...lines.map((line) => make("span", {}, sample(line), line.label)));
  const heading = make("h3", {}, title, make("button", { onclick: () => save(drawn(), title, lines) }, "Save SVG"));
  return make("figure", { "data-plot": title }, heading, svg, legend, caption);
}
