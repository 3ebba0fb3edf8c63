// The page. All that the reader chooses is in `state`, which the browser keeps for Back.
const everything = [...data.settings.keys()];
const fresh = { view: data.chosen, axis: data.axis ?? 0, isLog: false, eachRun: false, hidden: [], summaryOrder: null, runsOrder: null };
const key = JSON.stringify([data.settings, data.views.map((view) => view.metric)]);
const state = history.state?.key === key ? history.state : { key, ...fresh };
const [overview, controls, charts, runs] = ["summary", "axes", "charts", "runs"].map((id) => make("div", { id }));

function change(update) {
  history.replaceState(Object.assign(state, update), "");
  const focused = document.activeElement?.id;
  const tables = () => [overview, runs].map((part) => part.querySelector(".wide") ?? {});
  const [across, down] = [tables().map((part) => part.scrollLeft), scrollY];
  draw();
  tables().forEach((part, n) => (part.scrollLeft = across[n]));
  scrollTo(scrollX, down);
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
  const members = data.runs.filter((run) => run.setting === setting);
  named(row, members.length === 1 ? members[0] : null);
  row.prepend(make("td", {}, box, sample, only));
  row.classList.toggle("best", ["best", "tied"].includes(data.views[state.view].marks[setting]));
  row.onpointerenter = (event) => highlight(event.pointerType === "mouse" && !isHidden ? setting : null);
  row.onpointerleave = () => highlight(null);
}

// A row starts with its name, which links to the run's page if there is one.
function named(row, run) {
  const [cell, text] = [row.firstChild, row.firstChild.textContent];
  const href = run && `${run.page}#up=${run.page.split("/").length - 2}`;
  cell.className = "name";
  cell.replaceChildren(run ? make("a", { href }, text) : make("span", {}, text));
}

function drawSummary(view) {
  const options = data.views.map(({ metric }, value) => make("option", { value }, metric ?? "each run's best.metric"));
  const select = make("select", { id: "metric", autocomplete: "off" }, ...options);
  select.value = state.view;
  select.onchange = () => change({ view: Number(select.value) });
  const summary = (summaryOrder) => change({ summaryOrder });
  const first = make("th", {}, button("all", { hidden: [] }), " / ", button("none", { hidden: everything }));
  overview.replaceChildren(
    make("div", { class: "controls" }, make("label", { for: "metric" }, "Metric"), select, `${view.direction}.`),
    table(view.summary, { order: state.summaryOrder, onsort: summary, decorate: legend, first }),
    make("p", { class: "note" }, `Low to high is a 95% interval. A difference is from the best mean. ${view.verdict}`),
  );
}

function draw() {
  const view = data.views[state.view];
  if (!data.details) drawSummary(view);
  const link = (row, run) => named(row, data.details ? null : data.runs[run]);
  const each = (runsOrder) => change({ runsOrder });
  runs.replaceChildren(table(view.runs, { order: state.runsOrder, onsort: each, decorate: link }));
  const isKnown = (axis) => axis < AXES.indexOf("tokens") || data.runs.some((run) => Object.values(run.curves).some((points) => points[0]?.[axis] != null));
  const axes = AXES.map((name, axis) => button(name === "seconds" ? "wall time" : name, { axis }, axis === state.axis)).filter((_, axis) => isKnown(axis));
  const hasSeeds = data.runs.length > data.settings.length;
  const seeds = hasSeeds ? button("single seeds", { eachRun: !state.eachRun }, state.eachRun) : "";
  const log = button("log scale", { isLog: !state.isLog }, state.isLog);
  controls.replaceChildren("Against", ...axes, log, seeds, make("span", { class: "note" }, hasSeeds && !state.eachRun ? BAND : ""));
  const rank = (name) => (name === (view.metric ?? data.metric) ? -1 : name.startsWith("perf/") ? 2 : /^lr|grad_norm/.test(name) ? 1 : 0);
  const metrics = data.views.slice(1).map(({ metric }) => metric).sort((a, b) => rank(a) - rank(b));
  charts.replaceChildren(...metrics.map((metric) => chart(metric, state)));
  if (view.plot) charts.children[0].after(plot(view.plot, state.isLog, state.hidden));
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
