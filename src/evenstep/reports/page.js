// The page. All that the reader chooses is in `state`, which the browser keeps for Back.
const everything = [...data.settings.keys()];
const fresh = { view: data.chosen, axis: data.axis ?? 0, isLog: false, hidden: [], summaryOrder: null, runsOrder: null };
const key = JSON.stringify([data.settings, data.views.map((view) => view.metric)]);
const state = history.state?.key === key ? history.state : { key, ...fresh };
const [overview, controls, charts, runs] = ["summary", "axes", "charts", "runs"].map((id) => make("div", { id }));

function change(update) {
  history.replaceState(Object.assign(state, update), "");
  const focused = document.activeElement?.id;
  draw();
  document.getElementById(focused)?.focus({ preventScroll: true });
}

function button(text, update, pressed, id = text) {
  const more = pressed === undefined ? {} : { "aria-pressed": pressed };
  return make("button", { id, onclick: () => change(update), ...more }, text);
}

function highlight(setting) {
  for (const line of charts.querySelectorAll("[data-setting]")) {
    line.classList.toggle("dimmed", setting !== null && Number(line.dataset.setting) !== setting);
  }
}

function legend(row, setting) {
  const isHidden = state.hidden.includes(setting);
  const hidden = isHidden ? state.hidden.filter((n) => n !== setting) : [...state.hidden, setting];
  const own = { type: "checkbox", autocomplete: "off", id: `show ${setting}`, "aria-label": data.settings[setting] };
  const box = make("input", { ...own, onchange: () => change({ hidden }) });
  box.checked = !isHidden;
  const sample = make("svg", { width: 24, height: 10 }, make("path", { ...pen({ setting }), "stroke-width": 4, d: "M4,5H24" }));
  const only = button("only this", { hidden: everything.filter((n) => n !== setting) }, undefined, `only ${setting}`);
  row.prepend(make("td", {}, box, sample, only));
  row.classList.toggle("best", data.views[state.view].summary[1][setting].at(-1) === "best");
  row.onpointerenter = (event) => highlight(event.pointerType === "mouse" ? setting : null);
  row.onpointerleave = () => highlight(null);
}

function link(row, run) {
  const { page } = data.runs[run];
  const href = `${page}#up=${page.split("/").length - 2}`;
  row.lastChild.replaceChildren(make("a", { href }, row.lastChild.textContent));
}

function drawSummary(view) {
  const options = data.views.map(({ metric }, value) => make("option", { value }, metric ?? "each run's best.metric"));
  const select = make("select", { id: "metric", autocomplete: "off" }, ...options);
  select.value = state.view;
  select.onchange = () => change({ view: Number(select.value) });
  const [headings, rows] = structuredClone(view.summary);
  const at = headings.lastIndexOf("unfinished");
  const isOneMetric = rows.every((row) => row[at + 1] === rows[0][at + 1]);
  for (const row of rows) row.splice(at, 2, row[at] || null, isOneMetric ? null : row[at + 1]);
  const summary = (summaryOrder) => change({ summaryOrder });
  const first = make("th", {}, button("all", { hidden: [] }), " / ", button("none", { hidden: everything }));
  overview.replaceChildren(
    make("div", { class: "controls" }, make("label", { for: "metric" }, "Metric"), select, `${view.direction}.`),
    table([headings, rows], { order: state.summaryOrder, onsort: summary, decorate: legend, first }),
  );
}

function draw() {
  const view = data.views[state.view];
  if (!data.details) drawSummary(view);
  const each = (runsOrder) => change({ runsOrder });
  runs.replaceChildren(table(view.runs, { order: state.runsOrder, onsort: each, decorate: data.details ? null : link }));
  const isKnown = (axis) => axis < AXES.indexOf("tokens") || data.runs.some((run) => Object.values(run.curves).some((points) => points[0]?.[axis] != null));
  const axes = AXES.map((name, axis) => button(name === "seconds" ? "wall time" : name, { axis }, axis === state.axis)).filter((_, axis) => isKnown(axis));
  const band = data.runs.length > data.settings.length ? "A line is the mean over seeds, and its band one std each way." : "";
  const log = button("log scale", { isLog: !state.isLog }, state.isLog);
  controls.replaceChildren("Against", ...axes, log, make("span", { class: "note" }, band));
  const rank = (name) => (name === (view.metric ?? data.metric) ? -1 : name.startsWith("perf/") ? 2 : /^lr|grad_norm/.test(name) ? 1 : 0);
  const metrics = data.views.slice(1).map(({ metric }) => metric).sort((a, b) => rank(a) - rank(b));
  charts.replaceChildren(...metrics.map((metric) => chart(metric, state)));
}

function logged({ name, kind, steps, logged }) {
  const [view, caption] = [make("div"), make("span")];
  const last = steps.length - 1;
  const slider = make("input", { type: "range", autocomplete: "off", max: last, value: last, "aria-label": `step of ${name}` });
  slider.oninput = () => {
    const [step, content] = steps[slider.value];
    caption.textContent = ` step ${format(step)}` + (logged > steps.length ? ` (media/ has all ${logged})` : "");
    if (kind === "image") view.replaceChildren(make("img", { src: `data:image/png;base64,${content}`, alt: name }));
    else view.replaceChildren(kind === "text" ? make("pre", {}, content) : table([content[0] ?? [], content.slice(1)]));
  };
  slider.oninput();
  return make("figure", { class: "media" }, make("h3", {}, name), make("p", {}, last ? slider : "", caption), view);
}

const section = (title, ...content) => document.body.append(make("h2", {}, title), ...content);
const failures = data.failures.map((text) => make("p", { class: "failure" }, text));
document.title = data.title;
controls.className = "controls";
if (data.details) {
  const { plan, picture, config, media, error } = data.details;
  const up = Number(/^#up=(\d\d?)$/.exec(location.hash)?.[1] ?? data.details.up);
  if (up) document.body.append(make("a", { href: `${"../".repeat(up)}report.html` }, "All runs"));
  document.body.append(make("h1", {}, data.title), runs, error ? make("pre", { class: "failure" }, error) : "");
  section("Curves", controls, charts);
  if (media.length) section("Images, texts and tables", ...media.map(logged));
  const src = `data:image/png;base64,${picture}`;
  if (picture) section("The first batch, as augmented", make("img", { src, alt: "training images" }));
  if (plan) section("Plan", make("pre", {}, plan.replace(/^Plan\n/, "")));
  section("Config", make("pre", {}, config));
} else {
  document.body.append(make("h1", {}, data.title), ...data.notes.map((text) => make("pre", { class: "notes" }, text)), overview);
  section("Curves", controls, charts);
  section("Runs", runs, ...failures);
}
draw();
