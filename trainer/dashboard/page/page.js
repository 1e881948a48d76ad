const SMALL = {
  grad_norm: "gradient norm", clip_ratio: "clip ratio", entropy: "entropy", kl: "KL",
  filtered: "no signal", truncated: "truncated",
};
const POLL_MS = 1000;
const PATIENCE_MS = 5000;

let shown = JSON.parse(byId("record").textContent);
let steps = shown?.history ?? [];
let chartsKey = "";

const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];
const curve = (name) => new Map(steps.filter((each) => name in each).map((each) => [each.step, each[name]]));
const mark = (text, style) => byId("state").replaceWith(Object.assign(tag(text, style), { id: "state" }));

// Undefined if the trainer does not answer in time, as when it is frozen or gone.
const ask = (path) => fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) })
  .then((response) => response.json()).catch(() => undefined);

function view(step, group = 0) {
  Object.assign(viewed, { step, group });
  byId("step").value = step ?? "";
  if (shown) drawRollouts(shown, steps);
}

function drawCharts(state) {
  const key = [state.life, steps.length, state.accuracy.length, innerWidth].join();
  if (key === chartsKey) return;
  chartsKey = key;
  const parts = new Set(steps.flatMap(Object.keys).filter((name) => name.startsWith("rewards/")));
  const named = (labels) => Object.fromEntries(Object.entries(labels).map(([name, label]) => [label, curve(name)]));
  plot("learning", { "task reward": curve("reward"), "held-out": new Map(state.accuracy) }, 220, view);
  plot("parts", Object.fromEntries([...parts].map((name) => [name.slice("rewards/".length), curve(name)])), 220, view);
  plot("episodes", named({ turns: "turns", tool_calls: "tool calls", tool_errors: "tool errors" }), 220, view);  // Sets the next one's width.
  plot("lengths", named({ completion_tokens: "mean", completion_tokens_max: "longest" }), 220, view);
  for (const [name, label] of Object.entries(SMALL)) plot(name, { [label]: curve(name) }, 120, view);
}

function draw(state) {
  const last = steps.at(-1) ?? {};
  document.title = `${state.name}: step ${state.step}`;
  fill("name", state.name);
  if (state.trouble) mark("in trouble", "offline");
  else mark(state.state);
  fill("about", `${state.model} · run ${state.run.slice(0, 8)}`);
  fill("activity", state.activity, state.trouble ? make("p", { class: "warning" }, state.trouble) : "");
  const figures = {
    step: `${state.step} / ${state.steps}`,
    "task reward": last.reward?.toFixed(2) ?? "–",
    "held-out accuracy": state.accuracy.at(-1)?.[1].toFixed(2) ?? "–",
    "seconds a step": brief(median(steps.slice(-10).map((each) => each.seconds))),
    ...(state.shares?.length && last.speedup ? { "speed, over alone": `${last.speedup.toFixed(1)} ×` } : {}),
    nodes: state.nodes.length,
    slashed: state.slashed,
  };
  fill("figures", ...Object.entries(figures).map(([name, value]) =>
    make("div", {}, make("dt", {}, name), make("dd", {}, value))));
  drawCharts(state);
  fill("warnings", ...state.warnings.map((text) => make("li", {}, text)));
  fill("timeline", timeline(state.timeline, byId("timeline").clientWidth));
  const spared = steps.reduce((sum, each) => sum + state.checkpoint_bytes - each.delta_bytes, 0);
  fill("saved", !last.delta_bytes ? "No step has been published." :
    `The last step took ${bytes(last.delta_bytes)} in place of ${bytes(state.checkpoint_bytes)}. ` +
    `Deltas have saved each node ${bytes(spared)}.`);
  fill("spread", ...spread(state, steps));
  drawShares(state.shares ?? []);
  drawMembers(state.nodes);
  fill("rejections", ...(state.rejections.length ? state.rejections.map(rejection) : [quiet("None.")]));
  drawRollouts(state, steps);
}

async function poll(answeredAt = new Date()) {
  const state = await ask(`state?life=${shown?.life}&after=${steps.at(-1)?.step ?? 0}`);
  if (state) {
    steps = state.after ? steps.concat(state.history) : state.history;
    draw((shown = state));
  } else {
    mark("not answering", "offline");
    fill("activity", `The trainer has not answered since ${answeredAt.toLocaleTimeString()}. It may be frozen, or stopped.`);
  }
  if (shown?.state !== "finished") setTimeout(poll, POLL_MS, state ? new Date() : answeredAt);
}

for (const name of Object.keys(SMALL)) byId("stability").append(make("div", {}, make("div", { id: name })));
byId("search").addEventListener("input", () => shown && drawMembers(shown.nodes));
byId("more").addEventListener("click", () => { rowsShown *= 4; drawMembers(shown.nodes); });
byId("step").addEventListener("input", ({ target }) => view(target.value ? Number(target.value) : null));
byId("next").addEventListener("click", () => view(viewed.step ?? shown.step, viewed.group + 1));
byId("previous").addEventListener("click", () => view(viewed.step ?? shown.step, Math.max(0, viewed.group - 1)));
addEventListener("resize", () => shown && draw(shown));
if (shown) draw(shown);
else poll();
