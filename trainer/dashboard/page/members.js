// The pool: its table, which policy each member has, and whose work was turned down.

const ROWS_AT_ONCE = 50;
const SHARES_AT_ONCE = 12;
const COUNTS = ["credit", "accepted", "rejected", "trained_on"];
let rowsShown = ROWS_AT_ONCE;

function memberRow(node) {
  const cell = (label, style, ...content) => make("td", { "data-label": label, class: style }, ...content);
  const lag = node.behind ? [" ", tag(`${node.behind} behind`, "behind")] : [];
  return make("tr", {},
    cell("node", "who", ...nameOf(node)),
    cell("roles", "", node.roles.join(" + ")),
    cell("health", "", tag(node.state), ...lag),
    ...COUNTS.map((name) => cell(name.replace("_", " "), "number", node[name].toLocaleString("en"))),
    cell("trust", "", node.trust),
    cell("doing", "doing quiet", node.activity));
}

// As people type a name: with no capitals, accents or curly quotes.
const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[‘’]/g, "'").toLowerCase();

function byHealth(nodes) {
  const states = [...new Set(nodes.map((node) => node.state))].sort();
  return states.map((state) => `${nodes.filter((node) => node.state === state).length} ${state}`).join(", ");
}

function drawMembers(nodes) {
  const words = plain(byId("search").value).split(/\s+/);
  const about = (node) => [node.name, node.key, node.state, node.trust, ...node.roles, node.behind ? "behind" : ""];
  const found = nodes.filter((node) => words.every((word) => plain(about(node).join(" ")).includes(word)));
  const titles = ["node", "roles", "health", ...COUNTS, "trust", "last seen doing"].map((name) =>
    make("th", COUNTS.includes(name) ? { class: "number" } : {}, name.replace("_", " ")));
  const shown = found.slice(0, rowsShown);
  fill("nodes", make("table", {}, make("thead", {}, make("tr", {}, ...titles)), make("tbody", {}, ...shown.map(memberRow))));
  fill("count", `${shown.length} of ${counted(nodes.length, "node")} shown: ${byHealth(nodes)} in all`);
  showCard("nodes", nodes.length);
  byId("more").hidden = shown.length === found.length;
}

function drawShares(shares) {
  const rest = shares.slice(SHARES_AT_ONCE);
  const others = { name: `${rest.length} more`, share: rest.reduce((sum, each) => sum + each.share, 0) };
  fill("shares", ...[...shares.slice(0, SHARES_AT_ONCE), ...(rest.length ? [others] : [])].map((each) =>
    make("div", { class: "row" },
      make("span", {}, ...(each.key ? nameOf(each) : [each.name])),
      make("div", {}, make("meter", { value: each.share }), ` ${Math.round(100 * each.share)}%`))));
  showCard("shares", shares.length);
}

function spread(state, history) {
  const holders = new Map([[state.policy, [["trainer"]]]]);
  const sizes = new Map(history.slice(-64).map((each) => [each.step, bytes(each.delta_bytes)]));
  for (const node of state.nodes) {
    if (node.state !== "alive" || node.policy === null) continue;
    if (!holders.has(node.policy)) holders.set(node.policy, []);
    holders.get(node.policy).push(nameOf(node));
  }
  return [...holders].sort((a, b) => b[0] - a[0]).slice(0, 6).map(([policy, names]) => {
    const chips = names.slice(0, 8).map((name) => make("span", { class: "chip" }, ...name));
    const more = names.length > 8 ? `and ${names.length - 8} more` : "";
    const size = make("span", { class: "quiet" }, ` ${sizes.get(policy) ?? ""}`);
    return make("div", { class: "row" }, make("span", {}, `policy ${policy}`, size), make("div", {}, ...chips, more));
  });
}

function rejection(each) {
  const gone = "Its evidence cannot be replayed, as verification.keep_checkpoints left no room for its checkpoint.";
  return make("article", {},
    make("b", {}, ...nameOf(each)), " ", tag(each.outcome),
    make("p", {}, each.meaning),
    quiet(each.reason),
    each.command ? make("code", { class: "command" }, each.command) : "",
    each.command === "" ? make("p", { class: "warning" }, gone) : "");
}
