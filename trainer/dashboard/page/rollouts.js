// One group of one step. A saved page has the first group of some steps, and a live one asks.

const viewed = { step: null, group: 0, key: "" };

function conversation(turns) {
  const rows = turns.map(({ speaker, text }) => make("div", { class: `turn ${speaker}` },
    make("small", { class: "quiet" }, speaker), make("pre", {}, text)));
  return make("div", { class: "conversation" }, ...rows);
}

// The scale is from 0 to 1, widened to all the rewards that the run and the group have had.
function rolloutsOf(group, history) {
  const rewards = [...group.samples, ...history].map((each) => each.reward ?? 0);
  const [low, high] = [rewards.reduce((a, b) => Math.min(a, b), 0), rewards.reduce((a, b) => Math.max(a, b), 1)];
  const rows = group.samples.map(({ reward, parts, tokens, truncated, text, turns }) => {
    const share = (reward - low) / (high - low);
    const details = [...Object.entries(parts).map(([name, part]) => `${name} ${brief(part)}`), `${tokens} tokens`];
    return make("div", { class: "row" },
      make("div", {},
        make("span", { class: share > 2 / 3 ? "good" : share < 1 / 3 ? "bad" : "fair" }, `reward ${brief(reward)}`),
        quiet([...details, ...(truncated ? ["truncated"] : [])].join(", "))),
      turns ? conversation(turns) : make("pre", {}, text));
  });
  const about = make("p", {}, `Step ${group.step}, by `, ...nameOf({ name: group.worker, key: group.key }), group.trained ? ", trained on" : ", not trained on");
  return [about, make("pre", { class: "quiet prompt" }, group.prompt), ...rows];
}

function drawPlace(count) {
  byId("previous").disabled = viewed.group === 0;
  byId("next").disabled = viewed.group + 1 >= count;
  fill("place", count ? `group ${viewed.group + 1} of ${count}` : "");
}

function drawSavedRollouts(state, history, step) {
  const nearest = Object.keys(state.rollouts).sort((a, b) => Math.abs(a - step) - Math.abs(b - step))[0];
  const group = state.rollouts[nearest];
  showCard("samples", group);
  if (!group) return;
  const isKept = step >= Math.min(...Object.keys(state.rollouts)) && step <= Math.max(...Object.keys(state.rollouts));
  const wanted = isKept ? step : group.step;
  fill("samples", ...rolloutsOf(group, history),
    quiet(group.step === wanted ? "For the other groups of this step:" : `For step ${wanted}:`),
    make("code", { class: "command" }, `${state.rollouts_command} --step ${wanted}`));
}

async function drawRollouts(state, history) {
  const step = viewed.step ?? state.step;
  const key = `${state.life} ${step} ${viewed.group} ${state.step >= step}`;
  byId("step").placeholder = state.step;
  byId("latest").hidden = viewed.step === null;
  byId("groups").hidden = Boolean(state.rollouts);
  if (key === viewed.key) return;
  viewed.key = key;
  if (state.rollouts) return drawSavedRollouts(state, history, step);
  showCard("samples", state.step);
  byId("next").disabled = true;
  const found = await ask(`rollouts?step=${step}&group=${viewed.group}`);
  if (key !== viewed.key) return;
  drawPlace(found?.count ?? 0);
  if (found?.group) return fill("samples", ...rolloutsOf(found.group, history));
  if (!found) viewed.key = "";
  const none = step > state.step ? `Step ${step} is not done yet.` : `The rollouts of step ${step} were not kept.`;
  fill("samples", quiet(found ? none : "The trainer does not answer, so its rollouts cannot be read now."));
}
