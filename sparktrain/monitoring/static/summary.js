// The top of the page. Is it learning, when will it end, which worker is slow, and has anything been refused?

const PHASE_TONES = {
  training: "busy",
  serving: "busy",
  saving: "busy",
  finished: "good",
  interrupted: "warn",
  failed: "bad",
};

function showTile(id, value, detail, tone = "") {
  write(byId(id).querySelector("strong"), value, tone);
  write(byId(id).querySelector("p"), detail);
}

/** `trouble` says why the server cannot be reached, while that is so. */
function showHeader({ status, summary, about, ending }, trouble) {
  const lost = trouble && !status.failure;
  const [label, tone] = lost ? ["No contact", "warn"] : [summary.phase, PHASE_TONES[status.phase] ?? "muted"];
  const share = label === "Training" ? `${summary.percent}%` : label;
  document.title = joined(share, status.model, "sparktrain");
  write(byId("model"), status.model);
  write(byId("phase"), label, `pill ${tone}`);
  const restores = about.restores && `restored ${counted(about.restores, "time")} from a checkpoint`;
  const style = { dateStyle: "medium", timeStyle: "short" };
  const written = ending && `ended ${new Date(ending.time * 1000).toLocaleString([], style)}`;
  const version = `version ${whole(status.version)}`;
  write(byId("about"), joined(about.mode, `${about.optimizer} on the server`, version, restores, written));
  write(byId("release"), `sparktrain ${about.release}`);

  byId("spark-ui").hidden = !/^https?:\/\//.test(about.spark_ui ?? "");
  if (!byId("spark-ui").hidden) byId("spark-ui").href = about.spark_ui;

  const notice = ending?.reason ?? status.failure ?? trouble;
  write(byId("notice"), notice ?? "", `notice ${tone}`);
  byId("notice").hidden = !notice;
}

function showLossTile({ status: { loss, epochs }, history, timeline, curve }, over) {
  const validation = history.metrics.val_loss?.findLast(known);
  const first = (epochs ? curve[0]?.[1] : timeline.loss.find(known)) ?? loss;
  const trend = known(loss) && loss !== first && `${loss < first ? "↓ from" : "↑ from"} ${figure(first, 3)}`;
  const otherwise = known(loss) ? "the first value" : over ? "none was reported" : "none reported yet";
  const detail = joined(trend, known(validation) && `validation ${figure(validation)}`) || otherwise;
  showTile("tile-loss", figure(loss), detail, trend && loss > first ? "warn" : "");
}

function showTimeTile({ status, summary, ending }, over, trouble) {
  const [title, bar] = ["h2", "progress"].map((tag) => byId("tile-time").querySelector(tag));
  bar.value = status.completion;
  bar.hidden = !status.epochs;
  if (over || !status.epochs) {
    write(title, ending ? "Took" : "Running for");
    return showTile("tile-time", duration(status.seconds), joined(summary.position, !status.epochs && "no planned end"));
  }
  write(title, "Time left");
  const left = trouble ? null : status.seconds_left;
  const end = left > 60 && `ends ${timeOfDay(new Date(Date.now() + left * 1000))}`;
  // Seconds would only flicker, in a forecast of many minutes.
  const rounded = left > 300 ? Math.round(left / 60) * 60 : left;
  showTile("tile-time", duration(rounded), joined(`${summary.percent}%`, summary.position, end));
}

function showWorkersTile({ status, timeline }, over, trouble) {
  const { workers, workers_planned: planned } = status;
  const silent = workers.filter((one) => one.state === "silent");
  const slow = workers.filter((one) => one.straggler).sort((a, b) => a.rows_per_second - b.rows_per_second);
  const total = Math.max(planned, workers.length);
  const troubled = silent.length || slow.length;
  write(byId("tile-workers").querySelector("h2"), troubled ? `Of ${counted(total, "worker")}` : "Workers");
  if (troubled) {
    const value = [silent.length && `${whole(silent.length)} silent`, slow.length && `${whole(slow.length)} slow`];
    const [worst] = [...silent, ...slow];
    const rates = workers.map((one) => one.rows_per_second).filter(known);
    const usual = rates.sort((a, b) => a - b)[rates.length >> 1];
    const how = silent.length
      ? `last seen ${duration(worst.silent_seconds)} ago`
      : `at ${Math.round((100 * worst.rows_per_second) / usual)}% of the usual speed`;
    const tone = silent.length ? "bad" : "warn";
    return showTile("tile-workers", value.filter(Boolean).join(", "), `worker ${worst.worker} ${how}`, tone);
  }
  const present = workers.filter((one) => known(one.silent_seconds)).length;
  const value = present < total ? `${whole(present)} of ${whole(total)}` : whole(total);
  const to = timeline.rows.length - 1;
  const from = Math.max(timeline.rows.findIndex(Boolean), over ? 0 : to - 20);
  const rate = (timeline.rows[to] - timeline.rows[from]) / (timeline.seconds[to] - timeline.seconds[from]);
  const absent = `${whole(total - present)} ${over ? "never started" : "yet to start"}`;
  const state = present < total ? absent : "none slow or silent";
  showTile("tile-workers", value, trouble ? "as last heard" : joined(state, rate > 0 && `${whole(rate)} rows/s`));
}

function showRefusedTile({ status, summary: { refused, pushes } }) {
  const detail = joined(...pushes.filter((count) => !count.endsWith("refused")));
  showTile("tile-refused", whole(refused), detail, refused || status.rollbacks ? "bad" : "");
}
