// The page's charts, drawn by uPlot. Each has buttons to zoom, and a drag across it selects a range.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const tick = (value) => (known(value) ? figure(value).replace(/(\.\d*[1-9])0+(?=e|$)|\.0+(?=e|$)/, "$1") : "");
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power));
const TIME_STEPS = [1, 2, 5, 10, 15, 30, ...[1, 2, 5, 10, 15, 30, 60, 120, 360, 720, 1440, 4320, 14400].map((m) => m * 60)];
const SHORTEST_DRAG = 16; // In pixels. Less is a slip of the hand during a click or a tap.
const DEEPEST_ZOOM = 1000;
const FONT = "11px Inter, system-ui, sans-serif";

class Chart {
  /** `options`: the `height`, how to `format` a value and a `tick`, and whether values are `counts` or `fromZero`. */
  constructor(id, options) {
    this.options = { format: figure, tick, ...options };
    this.section = byId(id);
    this.empty = add(this.section, "p", "empty");
    this.plot = add(this.section, "div", "plot");
    this.key = add(this.section, "div", "key");
    this.legend = add(this.key, "span", "legend");
    const tools = add(this.key, "span", "tools");
    this.where = add(tools, "span");
    addButton(tools, "Zoom in", () => this.zoomToLatest());
    this.showAll = addButton(tools, "Show all", () => this.setZoom(null));
    this.note = add(this.section, "p", "note");
    this.plot.setAttribute("role", "img");
    new ResizeObserver(() => this.chart?.setSize(this.size())).observe(this.plot);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.chart?.redraw());
  }

  /** Each line has a `label`, a `colour`, and its own `x` and `y`. `axis` is "epoch" or "time". */
  show(allLines, { axis, start = 0, end, log = false, whenEmpty }) {
    const lines = allLines.map((line) => drawable(line, log)).filter((line) => line.x.length);
    const unfit = log && allLines.some((line) => line.y?.some((value) => known(value) && value <= 0));
    write(this.empty, unfit ? "A log scale cannot show these values: none is above zero." : whenEmpty);
    write(this.note, unfit && lines.length ? "Values of zero or less are left out: a log scale cannot show them." : "");
    this.plot.hidden = this.key.hidden = !lines.length;
    this.empty.hidden = !this.plot.hidden;
    if (!lines.length) return;

    // Not uPlot's own highest x, which is twice too high for a single point.
    end = Math.max(end, start + 1, ...lines.map(({ x }) => x.at(-1)));
    if (axis !== this.axis) this.zoom = null;
    Object.assign(this, { lines, axis, start, end });
    const data = uPlot.join(lines.map((line) => [line.x, line.y]));
    const form = JSON.stringify([axis, log, lines.map((line) => line.label)]);
    if (form !== this.form) {
      this.form = form;
      this.build(data, log);
    } else {
      this.chart.setData(data);
    }
    this.describe();
    const words = lines.map(({ label, y }) => `${label}: ${counted(y.length, "point")}, last ${figure(y.at(-1))}`);
    this.plot.setAttribute("aria-label", words.join("; "));
  }

  build(data, log) {
    this.chart?.destroy();
    this.chart = undefined;
    this.legend.replaceChildren();
    this.readings = this.lines.map((line) => {
      const entry = add(this.legend, "span");
      add(entry, "i").style.background = `var(--${line.colour})`;
      entry.append(line.label);
      return add(entry, "b");
    });

    const { counts, fromZero, tick } = this.options;
    const byTime = this.axis === "time";
    const look = { stroke: () => colour("muted"), font: FONT, ticks: { show: false }, gap: 6 };
    const grid = { stroke: () => colour("line"), width: 1 };
    const linear = (_, low, high) =>
      counts || fromZero
        ? [0, counts ? Math.max(high, 2) + 0.5 : high * 1.1 || 1]
        : uPlot.rangeNum(low, high, 0.08, true);
    const options = {
      ...this.size(),
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, bind: { mousedown: () => null, dblclick: () => null } },
      scales: {
        x: { time: false, range: () => this.range },
        y: log ? { distr: 3, range: (_, low, high) => [low / 1.15, high * 1.15] } : { range: linear },
      },
      axes: [
        {
          ...look,
          size: 24,
          space: 56,
          grid: { show: false },
          incrs: byTime ? TIME_STEPS : [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, ...WHOLE_STEPS],
          values: (_, ticks) => ticks.map(byTime ? clock : (at) => at.toLocaleString("en-US")),
        },
        {
          ...look,
          grid,
          ...(counts && { incrs: WHOLE_STEPS }),
          ...(log && {
            splits: (_, __, low, high) => logTicks(low, high, this.options.height / 30),
            filter: (_, ticks) => ticks,
          }),
          values: (_, ticks) => ticks.map(tick),
          size: (_, labels) => 12 + 6.6 * Math.max(3, ...(labels ?? []).map((label) => label.length)),
        },
      ],
      series: [{}, ...this.lines.map((line, index) => this.series(line, index))],
      hooks: { setCursor: [() => this.describe()] },
    };
    this.chart = new uPlot(options, data, this.plot);
    this.followDrags(this.chart);
  }

  /** The zoom is kept here, since uPlot is built anew for another line or scale. */
  get range() {
    return this.zoom ?? [this.start, this.end];
  }

  setZoom(zoom) {
    if (zoom && (zoom[1] - zoom[0]) * DEEPEST_ZOOM < this.end - this.start) return;
    this.zoom = zoom;
    this.chart.setData(this.chart.data);
    this.chart.setCursor({ left: -1, top: -1 }); // A finger leaves it where it was, and the key would go on reading there.
    this.describe();
  }

  /** To the later half of what is drawn. */
  zoomToLatest() {
    const [from, to] = this.range;
    const last = Math.min(to, Math.max(...this.lines.map(({ x }) => x.at(-1))));
    const end = last > from ? last : to;
    this.setZoom([(from + end) / 2, end]);
  }

  /** By pointer events, which a finger sends too. uPlot's own selection needs a mouse. */
  followDrags(chart) {
    const { over } = chart;
    const at = (event) => Math.max(0, Math.min(over.clientWidth, event.clientX - over.getBoundingClientRect().left));
    const select = (left, width) => chart.setSelect({ left, width, top: 0, height: over.clientHeight }, false);
    let start = null;
    over.onpointerdown = (event) => {
      if (event.button) return;
      start = at(event);
      over.setPointerCapture(event.pointerId);
    };
    over.onpointermove = (event) => known(start) && select(Math.min(start, at(event)), Math.abs(at(event) - start));
    over.onpointerup = () => {
      const { left, width } = chart.select;
      if (width >= SHORTEST_DRAG) this.setZoom([left, left + width].map((pixel) => chart.posToVal(pixel, "x")));
    };
    over.onlostpointercapture = () => {
      start = null;
      select(0, 0);
    };
    over.ondblclick = () => this.setZoom(null);
  }

  series(line, index) {
    const paint = () => colour(line.colour);
    const few = () => this.lines[index].x.length <= (line.dots ? 40 : 1);
    return {
      stroke: paint,
      width: line.dots ? 2 : 1.5,
      spanGaps: true,
      points: { show: few, size: 6, fill: paint, stroke: paint },
      ...(this.options.counts && { paths: uPlot.paths.stepped({ align: 1 }), fill: () => `${paint()}22` }),
    };
  }

  /** The key gives each line's value nearest to the pointer, or else its last. */
  describe() {
    const left = this.chart?.cursor.left ?? -1;
    const at = left >= 0 ? this.chart.posToVal(left, "x") : Infinity;
    this.lines.forEach(({ x, y }, index) => {
      const after = x.findIndex((one) => one >= at);
      const nearest = after < 0 ? x.length - 1 : after - (after > 0 && at - x[after - 1] < x[after] - at);
      write(this.readings[index], this.options.format(y[nearest]));
    });
    const [from, to] = this.range;
    const name = (x) => (this.axis === "time" ? clock(x) : x.toFixed(to - from > 3 ? 1 : 2));
    const unit = this.axis === "time" ? "" : "epoch ";
    const shown = this.zoom ? `${unit}${name(from)} to ${name(to)}` : `by ${this.axis}`;
    write(this.where, left >= 0 ? `at ${unit}${name(at)}` : shown);
    this.showAll.hidden = !this.zoom;
  }

  size() {
    return { width: Math.max(this.plot.clientWidth, 100), height: this.options.height };
  }
}

function addButton(parent, label, action) {
  const button = add(parent, "button");
  write(button, label);
  button.addEventListener("click", action);
  return button;
}

function drawable({ x, y = [], ...line }, log) {
  const fits = (_, index) => known(y[index]) && !(log && y[index] <= 0);
  return { ...line, x: x.filter(fits), y: y.filter(fits) };
}

/** About `room` round values between the two, however little or much of a decade they span. */
function logTicks(low, high, room) {
  const decades = Math.log10(high / low);
  const steps = decades > room / 3 ? [1] : decades > room / 8 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 7];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); 10 ** power < high; power += Math.ceil(decades / room)) {
    ticks.push(...steps.map((step) => +`${step}e${power}`).filter((one) => low <= one && one <= high));
  }
  return ticks.length > 1 ? ticks : [low * 1.15, high / 1.15];
}

const charts = {
  loss: new Chart("loss", { height: 230 }),
  metric: new Chart("metric", { height: 230 }),
  norms: new Chart("norms", { height: 130, format: (norm) => figure(norm, 3) }),
  apply: new Chart("apply", { height: 130, fromZero: true, format: brief, tick: (at) => (at ? brief(at) : "0") }),
  queue: new Chart("queue", { height: 130, counts: true, format: whole }),
};

function showCurves({ status, history, timeline, curve }, over) {
  const metrics = new Map(Object.entries(history.metrics));
  const start = status.initial_epoch;
  const epochs = history.epoch.map((epoch) => start + epoch);
  const pair = (name) => [
    { label: "training", colour: "first", dots: true, x: epochs, y: metrics.get(name) },
    { label: "validation", colour: "second", dots: true, x: epochs, y: metrics.get(`val_${name}`) },
  ];
  // Some room to grow into, but not all the planned epochs at once, which would squeeze the start into a corner.
  const reached = Math.max(status.epoch, timeline.epoch.at(-1) ?? 0);
  const end = start + (over ? reached : Math.min(status.epochs ?? reached, Math.ceil(reached * 1.5)));
  const byEpoch = { axis: "epoch", start, end };
  const whenEmpty = over ? "No loss was reported." : "The curve starts with the first trained batches.";
  const settings = { log: byId("log").checked, whenEmpty };
  if (status.epochs || history.epoch.length) {
    const live = { label: "live", colour: "faint", x: curve.map(([at]) => start + at), y: curve.map((one) => one[1]) };
    charts.loss.show([live, ...pair("loss")], { ...byEpoch, ...settings });
  } else {
    // Clients of a standalone server need not name epochs.
    const live = { label: "live", colour: "first", x: timeline.seconds, y: timeline.loss };
    charts.loss.show([live], { axis: "time", end: status.seconds, ...settings });
  }

  const names = [...new Set([...metrics.keys()].map((name) => name.replace(/^val_/, "")))].filter((n) => n !== "loss");
  const select = byId("metric-name");
  if (JSON.stringify(names) !== JSON.stringify([...select.options].map((option) => option.value))) {
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === select.value)));
    select.disabled = names.length < 2;
  }
  byId("metric").hidden = !names.length;
  charts.metric.show(pair(select.value), { ...byEpoch, whenEmpty: "It has no finite values." });
}

function showLoad({ status, timeline }, over) {
  const line = (label, key, colour = "first") => ({ label, colour, x: timeline.seconds, y: timeline[key] });
  // From the first push, since reading the rows and starting the workers may have taken most of the time so far.
  const start = timeline.seconds[timeline.queue_depth.findIndex(Boolean)];
  const settings = { axis: "time", start, end: status.seconds, whenEmpty: over ? "No push came." : "No push yet." };
  charts.norms.show([line("pushed", "push_norm"), line("applied", "step_norm", "second")], { ...settings, log: true });
  charts.apply.show([line("per push", "apply_seconds")], settings);
  charts.queue.show(timeline.queue_depth.some(Boolean) ? [line("pushes", "queue_depth")] : [], settings);
  write(byId("depth"), over ? "" : `now ${whole(status.queue_depth)}`);
}
