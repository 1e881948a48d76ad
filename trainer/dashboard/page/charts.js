// Every step is drawn. The legend gives the values under the pointer, or else the last ones.

const HUES = ["blue", "green", "amber", "violet", "red", "quiet"];
const PHASES = ["generation", "validation", "training", "broadcast"];
const charts = new Map();

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function lastOf(chart, series) {
  return chart.data[series].findLast((value) => value != null);
}

function newChart(element, labels, height, onPick) {
  const axis = { stroke: () => colour("quiet"), grid: { stroke: () => colour("line"), width: 1 }, ticks: { show: false } };
  const value = (chart, found, series, place) => rounded(place == null ? lastOf(chart, series) : found, 7);
  const chart = new uPlot({
    width: element.clientWidth,
    height,
    scales: { x: { time: false }, y: { range: (_, low, high) => (low || high ? uPlot.rangeNum(low, high, 0.1, true) : [0, 1]) } },
    cursor: { sync: { key: "steps" } },
    axes: [
      { ...axis, size: 28, incrs: [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power)) },
      { ...axis, size: 52, values: (_, ticks) => ticks.map(brief) },
    ],
    series: [
      { label: "step", value },
      ...labels.map((label, n) => ({ label, value, stroke: () => colour(HUES[n % HUES.length]), width: 1.5, spanGaps: true })),
    ],
  }, [[], ...labels.map(() => [])], element);
  chart.over.addEventListener("click", () => chart.cursor.idx != null && onPick(chart.data[0][chart.cursor.idx]));
  return chart;
}

// `curves` has a Map from step to value for each label. A chart that has none is hidden.
function plot(id, curves, height, onPick) {
  const element = byId(id);
  const drawn = Object.entries(curves).filter(([, points]) => points.size);
  const labels = drawn.map(([label]) => label);
  element.parentElement.hidden = !drawn.length && id !== "learning";
  let chart = charts.get(id);
  if (String(chart?.series.slice(1).map((each) => each.label)) !== String(labels)) {
    chart?.destroy();
    charts.set(id, (chart = newChart(element, labels, height, onPick)));
  }
  if (chart.width !== element.clientWidth) chart.setSize({ width: element.clientWidth, height });
  const steps = [...new Set(drawn.flatMap(([, points]) => [...points.keys()]))].sort((a, b) => a - b);
  const { min, max } = chart.scales.x;
  const isZoomed = chart.data[0].length > 1 && (min > chart.data[0][0] || max < chart.data[0].at(-1));
  chart.setData([steps, ...drawn.map(([, points]) => steps.map((step) => points.get(step) ?? null))], !isZoomed);
  if (isZoomed) chart.redraw();
}

function timeline(spans, width) {
  const [left, lane] = [76, 11];
  const steps = spans.filter(([phase]) => phase === "training").slice(-8);
  const end = Math.max(...spans.map((span) => span[3]));
  const start = steps.length === 8 ? steps[0][2] : Math.min(...spans.map((span) => span[2]));
  if (!(end > start)) return quiet("No step has begun.");
  const x = (time) => left + (Math.max(0, time - start) / (end - start)) * (width - left - 2);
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
