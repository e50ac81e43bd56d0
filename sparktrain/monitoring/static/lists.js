// The page's tables. Rows are updated in place, so that scrolling and selecting survive a refresh.

const MAX_ROWS = 1000;
const LONG_NAME = 20;
const NEARLY_FULL = 0.8;
const NATURAL = new Intl.Collator("en", { numeric: true });

/**
 * A column has a `title` and a `value` to sort by, and may have: `text` to show in its place, `style` for the cell,
 * `tone` for the text, `share` from 0 to 1 for a bar, and `hint` for the heading.
 */
class HtmlTable {
  constructor(id, columns) {
    const section = byId(id);
    this.columns = columns;
    this.aside = section.querySelector(".head span");
    this.empty = add(section, "p", "empty");
    this.scroll = add(section, "div", "scroll");
    this.scroll.tabIndex = 0;
    const table = add(this.scroll, "table");
    const head = add(add(table, "thead"), "tr");
    this.body = add(table, "tbody");
    this.headings = columns.map((column, index) => {
      const heading = add(head, "th", column.style === "number" ? "number" : "");
      heading.title = column.hint ?? "";
      write(add(heading, "button"), column.title);
      heading.addEventListener("click", () => this.sortBy(index));
      return heading;
    });
  }

  /** Ascending, then descending, then the order that `show` was given. */
  sortBy(index) {
    const sign = this.order?.index !== index ? 1 : this.order.sign > 0 ? -1 : 0;
    this.order = sign ? { index, sign } : null;
    this.headings.forEach((heading) => heading.removeAttribute("aria-sort"));
    if (sign) this.headings[index].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    this.show(...this.shown);
  }

  /** `order` describes that of `items`, and is said for as long as the reader has not chosen another. */
  show(items, aside, whenEmpty, order) {
    this.shown = [items, aside, whenEmpty, order];
    const part = items.length > MAX_ROWS && `showing ${whole(MAX_ROWS)} of ${whole(items.length)}`;
    write(this.aside, joined(aside, !this.order && order, part));
    write(this.empty, whenEmpty);
    this.scroll.hidden = !items.length;
    this.empty.hidden = !this.scroll.hidden;
    const rows = this.sorted(items).slice(0, MAX_ROWS);
    while (this.body.rows.length > rows.length) this.body.deleteRow(-1);
    rows.forEach((item, index) => {
      const row = this.body.rows[index] ?? this.addRow();
      this.columns.forEach((column, at) => {
        const span = row.cells[at].firstChild;
        const value = column.value(item);
        const text = String(column.text ? column.text(value, item) : (value ?? NONE));
        write(span, text, column.tone?.(item) ?? "");
        if (column.share) span.style.setProperty("--share", `${100 * column.share(item)}%`);
      });
    });
  }

  addRow() {
    const row = add(this.body, "tr");
    for (const column of this.columns) add(add(row, "td", column.style), "span");
    return row;
  }

  sorted(items) {
    if (!this.order) return items;
    const { value } = this.columns[this.order.index];
    const compare = (a, b) => (typeof a === "string" ? NATURAL.compare(a, b) : a - b);
    const present = items.filter((item) => known(value(item)));
    present.sort((a, b) => this.order.sign * compare(value(a), value(b)));
    return [...present, ...items.filter((item) => !known(value(item)))];
  }
}

const numeric = (title, key, text, hint) => ({ title, value: (item) => item[key], text, hint, style: "number" });
const plain = (title, key) => ({ title, value: (item) => item[key] });
const moment = { ...plain("At", "seconds"), text: clock, hint: "Time into the run", tone: () => "muted" };

const WORKER_TONES = { silent: "bad", finished: "good", running: "busy" };

const workerTable = new HtmlTable("workers", [
  plain("Worker", "worker"),
  { ...plain("State", "label"), tone: (one) => `pill ${one.tone}` },
  {
    ...numeric("Rows/s", "rows_per_second", whole, "Recent rows per second of training, leaving out waits"),
    tone: (one) => (one.straggler ? "warn" : ""),
  },
  {
    ...plain("Epoch", "epochs"),
    style: "bar",
    text: (done, one) => (known(done) ? done.toFixed(1) + (one.last ? ` of ${whole(one.last)}` : "") : NONE),
    share: (one) => one.share,
  },
  numeric("Loss", "loss", (loss) => figure(loss)),
  numeric(
    "Rows",
    "rows",
    (rows, one) => whole(rows) + (one.rows_skipped ? ` (${whole(one.rows_skipped)} skipped)` : ""),
    "In one epoch",
  ),
  numeric("Trained", "rows_trained", whole, "Rows in all its applied pushes"),
  numeric("Staleness", "staleness", whole, "How many versions old the base of its last push was"),
  {
    ...numeric("Last seen", "silent_seconds", (ago) =>
      known(ago) ? (ago < 3 ? "now" : `${duration(ago)} ago`) : NONE,
    ),
    tone: (one) => (one.state === "silent" ? "bad" : ""),
  },
  plain("Host", "host"),
  { ...plain("Device", "device"), text: (device, one) => joined(device ?? NONE, one.xla && "XLA") },
]);

function showWorkers({ status, summary }, over, trouble) {
  const byName = new Map(status.workers.map((one) => [one.worker, one]));
  const workers = summary.workers.map(([name, state, epochs]) => {
    const one = byName.get(name);
    const label = trouble && !over && ["starting", "running", "waiting"].includes(state) ? "unknown" : state;
    return {
      ...one,
      label,
      epochs,
      tone: one.straggler ? "warn" : (WORKER_TONES[label] ?? "muted"),
      last: status.epochs && status.initial_epoch + status.epochs,
      share: status.epochs ? one.epochs_done / status.epochs : 0,
      silent_seconds: (over || trouble) && one.state !== "silent" ? null : one.silent_seconds,
    };
  });
  const order = workers.some((one) => one.straggler || one.state === "silent") && "silent and slow ones first";
  workerTable.show(workers, "", over ? "No worker joined." : "No worker has joined yet.", order);
}

const serverTable = new HtmlTable("servers", [
  plain("Server", "server"),
  { ...plain("Address", "host"), text: (host, one) => (host ? `${host}:${one.port}` : "the driver") },
  numeric("Load", "load", (load) => load.toFixed(1), "The mean number of transfers under way or in line"),
  numeric("Weights", "weight_bytes", size, "Its slice"),
  numeric("Memory", "memory_bytes", size),
  numeric("CPU time", "cpu_seconds", duration),
  numeric("Received", "received_bytes", size),
  numeric("Sent", "sent_bytes", size),
]);

function showServers({ status: { servers } }) {
  byId("servers").hidden = !servers.length;
  serverTable.show(servers, "", "");
}

const MILD = {
  clipped: "warn",
  rewound: "warn",
  taken_over: "warn",
  long_rounds: "warn",
  schedule_over: "warn",
  rolled_back: "warn",
  too_stale: "warn",
  superseded: "warn",
  run_closed: "muted",
};
const eventTable = new HtmlTable("events", [
  moment,
  { ...plain("Kind", "kind"), tone: (one) => `pill ${MILD[one.kind] ?? "bad"}` },
  plain("Worker", "worker"),
  {
    ...plain("Reason and tensor", "message"),
    style: "prose",
    text: (message, { tensor }) => {
      const reason = message.replace(/^its push (of rows )?was refused: /, "");
      return tensor && !reason.includes(tensor) ? `${reason}, in ${tensor}` : reason;
    },
  },
]);

function showEvents({ status: { events } }) {
  const total = events.at(-1)?.number ?? 0;
  const aside = total > events.length && `the last ${events.length} of ${whole(total)}`;
  eventTable.show([...events].reverse(), aside, "Nothing has been refused, clipped or rolled back.");
}

const checkpointTable = new HtmlTable("checkpoints", [
  moment,
  numeric("Epochs", "epoch", whole, "Whole epochs in it. It also holds each worker's position in the next"),
  numeric("Version", "version", whole),
  {
    ...plain("Written", "bytes"),
    style: "prose",
    text: (bytes, one) => (one.error ? `Failed: ${one.error}` : `${size(bytes)} in ${brief(one.write_seconds)}`),
    tone: (one) => (one.error ? "bad" : ""),
  },
]);

function showCheckpoints({ status, about }) {
  const none = about.checkpoint_dir ? "None has been written yet." : "This run has no checkpoint_dir.";
  const numbered = status.checkpoints.map((one) => ({ ...one, epoch: status.initial_epoch + one.epoch }));
  checkpointTable.show(numbered.reverse(), about.checkpoint_dir, none);
}

const embeddingTable = new HtmlTable("tables", [
  { ...plain("#", "table"), tone: () => "muted" },
  plain("Layer", "name"),
  { ...plain("Shape", "output_dim"), text: (width, one) => `${one.input_dim ? whole(one.input_dim) : "any id"} × ${width}` },
  { ...plain("Optimizer state", "state"), tone: () => "muted" },
  numeric("Vectors stored", "rows", whole, "Those that have been trained or loaded"),
  numeric("Memory", "bytes", size, "With the optimizer's state and the index"),
  numeric("Vectors prefetched", "rows_prefetched", whole),
  numeric("Vectors pushed", "rows_pushed", whole),
]);

function showTables({ status }) {
  byId("tables").hidden = !status.tables.length;
  const tables = status.tables.map((one) => ({ ...one, state: one.trainable ? one.slots.join(", ") || "none" : "frozen" }));
  const memory = `${size(status.table_bytes)} of ${size(status.table_memory)}`;
  embeddingTable.show(tables, joined(memory, `${whole(status.row_pushes.applied)} pushes of rows`), "");
  embeddingTable.aside.className = status.table_bytes > NEARLY_FULL * status.table_memory ? "warn" : "muted";
}

const tensorTable = new HtmlTable("tensors", [
  { ...plain("#", "name"), tone: () => "muted" },
  plain("Path", "path"),
  { ...plain("Shape", "size"), text: (_, one) => one.shape.join(" × ") || "scalar" },
  { ...plain("Kind", "role"), text: (role, one) => `${role}, ${one.dtype}`, tone: () => "muted" },
  numeric("Norm", "norm", (norm) => figure(norm)),
  numeric("Largest", "largest", (largest) => figure(largest), "The largest magnitude"),
  numeric("Last change", "change", (change) => figure(change, 3), "The norm of its last change"),
  numeric("In version", "changed_version", whole),
]);

/** A long start that all paths share, such as the model's name. It leaves each path its layer and its own name. */
function sharedStart(paths) {
  const parts = paths.map((path) => path.split("/").slice(0, -2));
  const end = parts[0]?.findIndex((part, at) => parts.some((other) => other[at] !== part));
  const start = (parts[0] ?? []).slice(0, end < 0 ? undefined : end).join("/");
  return start.length > LONG_NAME ? start : "";
}

function showTensors({ tensors: { tensors, version } }) {
  const start = sharedStart(tensors.map((one) => one.path));
  const sized = tensors.map((one) => ({
    ...one,
    path: one.path.slice(start ? start.length + 1 : 0),
    size: one.shape.reduce((a, b) => a * b, 1),
  }));
  const values = counted(sized.reduce((sum, one) => sum + one.size, 0), "value");
  const aside = joined(start && `in ${start}/`, `${values}, as of version ${whole(version)}`);
  tensorTable.show(sized, aside, "The model has no weights.");
}
