// The head of the page and the tab's title: how the run is, why, and what would help.

const MARKS = { alarm: "⚠ ", waiting: "⏸ ", fine: "" };

function stateInWords({ state, diagnosis }) {
  if (state !== "running") return state;
  if (diagnosis.cause === "paused") return "paused";
  return { fine: "running", waiting: "waiting", alarm: "in trouble" }[diagnosis.level];
}

// What the page says of a trainer that has fallen silent without having told of its end.
function silence(news, since) {
  const summary = `The trainer has not answered since ${since.toLocaleTimeString()}.`;
  const remedy = "It may be frozen, killed or out of reach. This page goes on when it answers again.";
  const diagnosis = { cause: "silent", level: "alarm", summary, details: [], remedy, command: "" };
  return { name: news?.name ?? "intellect-node", state: "not answering", diagnosis, progress: "" };
}

function drawNews(news, step) {
  const { cause, level, summary, details, remedy, command } = news.diagnosis;
  const state = stateInWords(news);
  const why = news.state === "running" && level !== "fine" ? cause.replaceAll("-", " ") : state;
  document.title = `${MARKS[level]}${news.name}: ${state === "running" ? `step ${step}` : why}`;
  fill("name", news.name);
  fill("state", state);
  byId("state").className = `tag ${level === "alarm" ? "alarm" : state}`;
  const box = byId("diagnosis");
  Object.assign(box.dataset, { cause, level });
  box.hidden = false;
  fill("diagnosis",
    make("p", { class: "summary" }, summary),
    ...details.map((each) => make("p", {}, each)),
    remedy ? make("p", {}, remedy) : "",
    command ? make("code", { class: "command" }, command) : "");
  fill("activity", news.progress);
}
