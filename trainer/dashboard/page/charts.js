// Every step is drawn. The legend gives the values under the pointer, or else the last ones.

const HUES = ["blue", "green", "amber", "violet", "red", "quiet"];
const PHASES = ["generation", "validation", "training", "broadcast"];
const DRAG_PIXELS = 3;
const DOUBLE_CLICK_MS = 300;
const charts = new Map();
let pendingPick;

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// A curve that is measured now and then says of which step its last value is.
function lastOf(chart, series) {
  const place = chart.data[series].findLastIndex((value) => value != null);
  const value = rounded(chart.data[series][place], 7);
  return place < 0 || place === chart.data[0].length - 1 ? value : `${value} at step ${chart.data[0][place]}`;
}

function pickOnClick(chart, onPick) {
  let pressedAt = 0;
  chart.over.addEventListener("mousedown", (event) => { pressedAt = event.clientX; });
  chart.over.addEventListener("click", (event) => {
    const step = chart.data[0][chart.posToIdx(event.clientX - chart.over.getBoundingClientRect().left)];
    clearTimeout(pendingPick);
    // A drag ends in a click too, and a double click begins with one.
    if (Math.abs(event.clientX - pressedAt) > DRAG_PIXELS || event.detail > 1) return;
    pendingPick = setTimeout(() => {
      for (const each of charts.values()) each.setCursor({ left: -10, top: -10 });  // A finger never leaves.
      onPick(Math.max(1, step));
    }, DOUBLE_CLICK_MS);
  });
}

function newChart(element, labels, unit, height, onPick) {
  const axis = {
    stroke: () => colour("quiet"), grid: { stroke: () => colour("line"), width: 1 }, ticks: { show: false },
    labelSize: 14, labelFont: "12px system-ui",
  };
  const value = (chart, found, series, place) => (place == null ? lastOf(chart, series) : rounded(found, 7));
  const chart = new uPlot({
    width: element.clientWidth,
    height,
    scales: { x: { time: false }, y: { range: (_, low, high) => (low || high ? uPlot.rangeNum(low, high, 0.1, true) : [0, 1]) } },
    cursor: { sync: { key: "steps" } },
    axes: [
      { ...axis, label: "step", size: 24, incrs: [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power)) },
      { ...axis, label: unit, size: 48, values: (_, ticks) => ticks.map(brief) },
    ],
    series: [
      { label: "step", value },
      ...labels.map((label, n) => ({ label, value, stroke: () => colour(HUES[n % HUES.length]), width: 1.5, spanGaps: true })),
    ],
  }, [[], ...labels.map(() => [])], element);
  pickOnClick(chart, onPick);
  return chart;
}

// `curves` has a Map from step to value for each label. A chart that has none is hidden.
function plot(id, curves, unit, height, onPick) {
  const element = byId(id);
  const drawn = Object.entries(curves).filter(([, points]) => points.size);
  const labels = drawn.map(([label]) => label);
  element.parentElement.hidden = !drawn.length;
  let chart = charts.get(id);
  if (String(chart?.series.slice(1).map((each) => each.label)) !== String(labels)) {
    chart?.destroy();
    charts.set(id, (chart = newChart(element, labels, unit, height, onPick)));
  }
  if (chart.width !== element.clientWidth) chart.setSize({ width: element.clientWidth, height });
  const steps = [...new Set(drawn.flatMap(([, points]) => [...points.keys()]))].sort((a, b) => a - b);
  const { min, max } = chart.scales.x;
  const isZoomed = chart.data[0].length > 1 && (min > chart.data[0][0] || max < chart.data[0].at(-1));
  chart.setData([steps, ...drawn.map(([, points]) => steps.map((step) => points.get(step) ?? null))], !isZoomed);
  if (isZoomed) chart.redraw();
  chart.setLegend({ idx: chart.cursor.idx });
}

function timeline(spans, width) {
  const [left, lane] = [76, 11];
  const steps = spans.filter(([phase]) => phase === "training").slice(-8);
  const end = Math.max(...spans.map((span) => span[3]));
  const start = steps.length === 8 ? steps[0][2] : Math.min(...spans.map((span) => span[2]));
  if (!(end > start)) return "";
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
