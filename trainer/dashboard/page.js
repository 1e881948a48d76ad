"use strict";
// Names, reasons and model text come from strangers. They enter the page only as text nodes.

const SVG_TAGS = new Set(["svg", "line", "polyline", "circle", "rect", "text", "title"]);
const PHASES = ["generation", "validation", "training", "broadcast"];
const STABILITY = {
  grad_norm: "gradient norm", clip_ratio: "clip ratio", entropy: "entropy", kl: "KL", filtered: "groups with no signal",
};

function make(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const byId = (id) => document.getElementById(id);
const quiet = (text) => make("p", { class: "quiet" }, text);
const tag = (text) => make("span", { class: `tag ${text}` }, text);
const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];
const brief = (value) => (value === undefined ? "–" : String(Number(value.toPrecision(3))));

// What has not changed is left alone, so that a selection or a scroll position survives.
function fill(id, ...children) {
  const fresh = make("div", {}, ...children);
  if (fresh.innerHTML !== byId(id).innerHTML) byId(id).replaceChildren(...fresh.childNodes);
}

function bytes(count) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(Math.max(1, count)) / 3)));
  return `${brief(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function chart(series, width, height, lastStep, withAxes) {
  const values = series.flatMap((each) => each.points.map(([, value]) => value));
  const low = Math.min(0, ...values);
  const high = Math.max(withAxes ? 1 : 1e-12, ...values);
  const [left, bottom] = withAxes ? [34, 20] : [0, 2];
  const x = (step) => left + (step / Math.max(1, lastStep)) * (width - left - 6);
  const y = (value) => 6 + (1 - (value - low) / (high - low)) * (height - bottom - 6);
  const svg = make("svg", { width, height, role: "img", "aria-label": series[0].label });
  for (const share of withAxes ? [0, 0.25, 0.5, 0.75, 1] : [0]) {
    const value = low + share * (high - low);
    svg.append(make("line", { x1: left, x2: width, y1: y(value), y2: y(value) }));
    if (!withAxes) continue;
    const step = Math.round(share * lastStep);
    svg.append(
      make("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, brief(value)),
      make("text", { x: x(step), y: height - 2, "text-anchor": "middle" }, share ? step : "step 0"),
    );
  }
  for (const { points, style, dots } of series) {
    const places = points.map(([step, value]) => [x(step), y(value)]);
    svg.append(make("polyline", { class: style, points: places.join(" ") }));
    for (const [cx, cy] of dots ? places : places.slice(-1)) {
      svg.append(make("circle", { class: style, cx, cy, r: 3 }));
    }
  }
  return svg;
}

function timeline(spans, width) {
  const [left, lane] = [76, 11];
  const steps = spans.filter(([phase]) => phase === "training").slice(-8);
  const end = Math.max(...spans.map((span) => span[3]));
  const start = steps.length === 8 ? steps[0][2] : Math.min(...spans.map((span) => span[2]));
  if (!(end > start)) return quiet("No step has begun.");
  const x = (time) => left + (Math.max(0, time - start) / (end - start)) * (width - left);
  const svg = make("svg", { width, height: 4 * (4 * lane + 6) + 16, role: "img", "aria-label": "timeline" });
  PHASES.forEach((phase, row) => {
    const top = row * (4 * lane + 6);
    svg.append(
      make("line", { x1: 0, x2: width, y1: top + 4 * lane + 2, y2: top + 4 * lane + 2 }),
      make("text", { x: 0, y: top + 2 * lane + 3 }, phase),
    );
    for (const [, step, from, to] of spans.filter((span) => span[0] === phase && span[3] >= start)) {
      const box = { x: x(from), y: top + (step % 4) * lane, width: Math.max(2, x(to) - x(from)) };
      const hint = make("title", {}, `step ${step}: ${brief(to - from)} s`);
      svg.append(make("rect", { ...box, height: lane - 2, rx: 2, class: `hue-${step % 4}` }, hint));
    }
  });
  const base = 4 * (4 * lane + 6) + 12;
  svg.append(
    make("text", { x: left, y: base }, `${brief(end - start)} s earlier`),
    make("text", { x: width, y: base, "text-anchor": "end" }, "latest"),
  );
  return svg;
}

function spread(state) {
  const holders = new Map(state.history.slice(-5).map((each) => [each.step, []]));
  const sizes = new Map(state.history.map((each) => [each.step, bytes(each.delta_bytes)]));
  holders.set(state.step, ["trainer"]);
  for (const node of state.nodes) {
    if (node.state !== "alive" || node.policy === null) continue;
    holders.set(node.policy, [...(holders.get(node.policy) ?? []), node.name]);
  }
  return [...holders].sort((a, b) => b[0] - a[0]).slice(0, 6).map(([policy, names]) => {
    const chips = names.slice(0, 12).map((name) => make("span", { class: "chip" }, name));
    const more = names.length > 12 ? `and ${names.length - 12} more` : "";
    const size = make("span", { class: "quiet" }, ` ${sizes.get(policy) ?? ""}`);
    const label = make("span", {}, `policy ${policy}`, size);
    return make("div", { class: "row holders" }, label, make("div", {}, ...chips, more));
  });
}

function nodeTable(nodes) {
  const counts = ["credit", "accepted", "rejected", "trained_on"];
  const cell = (kind, content, isCount) => make(kind, isCount ? { class: "number" } : {}, content);
  const head = ["node", "roles", "health", ...counts, "trust", "last seen doing"];
  const rows = nodes.map((node) => make("tr", {},
    make("td", { title: node.key }, node.name),
    ...[node.roles.join(" + "), tag(node.state)].map((each) => cell("td", each)),
    ...counts.map((name) => cell("td", node[name].toLocaleString("en"), true)),
    cell("td", node.trust),
    make("td", { class: "quiet" }, node.activity)));
  const titles = head.map((name) => cell("th", name.replace("_", " "), counts.includes(name)));
  return make("table", {}, make("tr", {}, ...titles), ...rows);
}

function rejection({ name, outcome, reason, evidence }) {
  const replay = evidence ? make("code", { class: "quiet" }, `intellect-node verify ${evidence}`) : "";
  return make("article", {}, make("b", {}, name), " ", tag(outcome), make("p", {}, reason), replay);
}

function conversation(turns) {
  const rows = turns.map(({ speaker, text }) => make("div", { class: `turn ${speaker}` },
    make("small", { class: "quiet" }, speaker), make("pre", {}, text)));
  return make("div", { class: "conversation" }, ...rows);
}

function sample({ prompt, completions }) {
  const rows = completions.map(({ reward, text, turns }, place) => make("div", { class: "row" },
    make("span", { class: place ? "bad" : "good" }, `reward ${brief(reward)}`),
    turns ? conversation(turns) : make("pre", {}, text)));
  return make("article", {}, make("pre", { class: "quiet" }, prompt), ...rows);
}

function draw(state) {
  const last = state.history.at(-1) ?? {};
  const curve = (name) => state.history.filter((each) => name in each).map((each) => [each.step, each[name]]);
  const width = byId("learning").clientWidth;
  const reach = Math.min(state.steps, Math.max(20, 4 * Math.ceil(state.step * 0.3)));
  document.title = `${state.name}: step ${state.step}`;
  fill("name", state.name);
  byId("state").replaceWith(Object.assign(tag(state.state), { id: "state" }));
  fill("about", `${state.model} · run ${state.run.slice(0, 8)}`);
  fill("activity", state.activity);
  const figures = {
    step: `${state.step} / ${state.steps}`,
    "task reward": last.reward?.toFixed(2) ?? "–",
    "held-out accuracy": state.accuracy.at(-1)?.[1].toFixed(2) ?? "–",
    "seconds a step": brief(median(curve("seconds").slice(-10).map(([, seconds]) => seconds))),
    nodes: state.members,
    slashed: state.slashed,
  };
  fill("figures", ...Object.entries(figures).map(([name, value]) =>
    make("div", {}, make("dt", {}, name), make("dd", {}, value))));
  fill("learning", chart([
    { label: "reward and accuracy by step", style: "reward", points: curve("reward") },
    { style: "accuracy", points: state.accuracy, dots: true },
  ], width, 200, reach, true));
  const measured = Object.entries(STABILITY).filter(([name]) => name !== "kl" || curve(name).length).slice(0, 4);
  fill("stability", ...measured.map(([name, label]) => make("div", {},
    make("p", {}, make("span", { class: "quiet" }, `${label} `), brief(last[name])),
    chart([{ label, style: "hue-3", points: curve(name) }], width / 2 - 8, 78, reach, false))));
  fill("warnings", ...state.warnings.map((text) => make("li", {}, text)));
  fill("timeline", timeline(state.timeline, width));
  fill("saved", last.delta_bytes === undefined ? "No step has been published." :
    `The last step took ${bytes(last.delta_bytes)} in place of ${bytes(state.checkpoint_bytes)}. ` +
    `Deltas have saved each node ${bytes(state.saved_bytes)}.`);
  fill("spread", ...spread(state));
  fill("nodes", nodeTable(state.nodes));
  fill("rejections", ...(state.rejections.length ? state.rejections.map(rejection) : [quiet("None.")]));
  fill("samples", ...(state.samples.length ? state.samples.map(sample) : [quiet("None yet.")]));
}

let shown = JSON.parse(byId("record").textContent);

async function poll() {
  const state = await fetch("state").then((response) => response.json()).catch(() => null);
  if (state) draw((shown = state));
  else byId("state").replaceWith(Object.assign(tag("offline"), { id: "state" }));
  if (shown?.state !== "finished") setTimeout(poll, 1000);
}

addEventListener("resize", () => shown && draw(shown));
if (shown) draw(shown);
else poll();
