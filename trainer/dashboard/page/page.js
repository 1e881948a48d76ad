const SMALL = {
  grad_norm: "gradient norm", clip_ratio: "clip ratio", entropy: "entropy", kl: "KL",
  filtered: "no signal", truncated: "truncated",
};
const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const LIVE_STATES = ["loading", "running"];

let shown = JSON.parse(byId("record").textContent);
let steps = shown?.history ?? [];
let news = shown?.news;
let chartsKey = "";
let unanswered = 0;

const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];
const curve = (name) => new Map(steps.filter((each) => name in each).map((each) => [each.step, each[name]]));

// Undefined if the trainer does not answer in time, as when it is frozen or gone.
const ask = (path) => fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) })
  .then((response) => response.json()).catch(() => undefined);

function view(step, group = 0) {
  Object.assign(viewed, { step, group });
  byId("step").value = step ?? "";
  if (shown) drawRollouts(shown, steps);
}

function openStep(step) {
  view(step);
  byId("rollouts").focus({ preventScroll: true });
  byId("rollouts").scrollIntoView();
}

function drawCharts(state) {
  const key = [state.life, steps.length, state.accuracy.at(-1), state.accuracy.length, innerWidth].join();
  if (key === chartsKey) return;
  chartsKey = key;
  const parts = new Set(steps.flatMap(Object.keys).filter((name) => name.startsWith("rewards/")));
  const named = (labels) => Object.fromEntries(Object.entries(labels).map(([name, label]) => [label, curve(name)]));
  plot("learning", { "task reward": curve("reward"), "held-out": new Map(state.accuracy) }, "reward", 220, openStep);
  plot("parts", Object.fromEntries([...parts].map((name) => [name.slice("rewards/".length), curve(name)])), "reward", 220, openStep);
  plot("episodes", named({ turns: "turns", tool_calls: "tool calls", tool_errors: "tool errors" }), "in an episode", 220, openStep);  // Sets the next one's width.
  plot("lengths", named({ completion_tokens: "mean", completion_tokens_max: "longest" }), "tokens", 220, openStep);
  showCard("stability", steps.length);
  for (const name of Object.keys(SMALL)) byId(name).parentElement.hidden = !curve(name).size;  // Sets their widths.
  for (const [name, label] of Object.entries(SMALL)) plot(name, { [label]: curve(name) }, label, 140, openStep);
}

function draw(state) {
  const last = steps.at(-1) ?? {};
  document.querySelector("main").hidden = false;
  fill("about", `${state.model} · run ${state.run.slice(0, 8)}`);
  const figures = {
    step: `${state.step} / ${state.steps}`,
    "task reward": last.reward?.toFixed(2),
    "held-out accuracy": state.accuracy.at(-1)?.[1].toFixed(2),
    "seconds a step": steps.length ? brief(median(steps.slice(-10).map((each) => each.seconds))) : undefined,
    ...(state.shares?.length && last.speedup ? { "speed, over alone": `${last.speedup.toFixed(1)} ×` } : {}),
    "nodes alive": `${state.nodes.filter((node) => node.state === "alive").length} of ${state.nodes.length}`,
    slashed: state.slashed || undefined,
  };
  fill("figures", ...Object.entries(figures).filter(([, value]) => value !== undefined).map(([name, value]) =>
    make("div", {}, make("dt", {}, name), make("dd", {}, value))));
  drawCharts(state);
  fill("warnings", ...state.warnings.map((text) => make("li", {}, text)));
  showCard("timeline", state.timeline.some(([, , from, to]) => to > from));
  showCard("spread", last.delta_bytes);
  fill("timeline", timeline(state.timeline, byId("timeline").clientWidth));
  const spared = steps.reduce((sum, each) => sum + state.checkpoint_bytes - each.delta_bytes, 0);
  fill("saved", !last.delta_bytes ? "" :
    `The last step took ${bytes(last.delta_bytes)} in place of ${bytes(state.checkpoint_bytes)}. ` +
    `Deltas have saved each node ${bytes(spared)}.`);
  fill("spread", ...spread(state, steps));
  drawShares(state.shares ?? []);
  drawMembers(state.nodes);
  fill("rejections", ...state.rejections.map(rejection));
  showCard("rejections", state.rejections.length);
  drawRollouts(state, steps);
}

// The page never stops asking, since a run that has ended may be resumed.
async function poll() {
  const state = await ask(`state?life=${shown?.life}&after=${steps.at(-1)?.step ?? 0}`);
  if (state) {
    steps = state.after ? steps.concat(state.history) : state.history;
    draw((shown = state));
  }
  unanswered = state === undefined ? unanswered + 1 : 0;
  setTimeout(poll, POLL_MS);
}

// The trainer holds each request for a moment, so even a tab in the background hears of its end.
async function followNews() {
  let answeredAt = new Date();
  for (;;) {
    const told = await ask(`news?state=${news?.state}`);
    if (told) news = told;
    const hasEnded = news && !LIVE_STATES.includes(news.state);
    // Its news come from a thread of their own, which may outlive a daemon that hangs.
    const isSilent = !told || (unanswered > 1 && told.diagnosis.level !== "alarm");
    if (!isSilent) answeredAt = new Date();
    drawNews(isSilent && !hasEnded ? silence(news, answeredAt) : news, shown?.step ?? 0);
    if (!told) await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

for (const name of Object.keys(SMALL)) byId("stability").append(make("div", {}, make("div", { id: name })));
byId("search").addEventListener("input", () => shown && drawMembers(shown.nodes));
byId("more").addEventListener("click", () => { rowsShown *= 4; drawMembers(shown.nodes); });
byId("step").addEventListener("input", ({ target }) => view(target.value ? Number(target.value) : null));
byId("next").addEventListener("click", () => view(viewed.step ?? shown.step, viewed.group + 1));
byId("previous").addEventListener("click", () => view(viewed.step ?? shown.step, Math.max(0, viewed.group - 1)));
byId("latest").addEventListener("click", () => view(null));
addEventListener("resize", () => shown && draw(shown));
if (shown) {
  draw(shown);
  drawNews(news, shown.step);
} else {
  poll();
  followNews();
}
