// The top of the page. Is it learning, when will it end, which worker is slow, and has anything been refused?

const PHASES = {
  starting: ["Starting", "muted"],
  training: ["Training", "busy"],
  serving: ["Serving", "busy"],
  saving: ["Saving", "busy"],
  closed: ["Closed", "muted"],
  finished: ["Finished", "good"],
  stopped: ["Stopped", "muted"],
  interrupted: ["Interrupted", "warn"],
  failed: ["Failed", "bad"],
  lost: ["No contact", "warn"],
};

function phaseOf({ status, ending }) {
  if (ending) return ending.outcome;
  if (status.failure) return "failed";
  // A fit's driver has yet to say how it ended. A standalone server stays up until it is told to stop.
  if (status.closed) return status.epochs ? "saving" : "closed";
  if (!status.epochs) return "serving";
  return status.pushes.applied || status.workers.some((one) => one.steps) ? "training" : "starting";
}

function showTile(id, value, detail, tone = "") {
  write(byId(id).querySelector("strong"), value, tone);
  write(byId(id).querySelector("p"), detail);
}

/** `trouble` says why the server cannot be reached, while that is so. */
function showHeader(data, trouble) {
  const { status, about, ending } = data;
  const [label, tone] = PHASES[trouble && !status.failure ? "lost" : phaseOf(data)];
  const share = label === "Training" ? `${Math.floor(status.completion * 100)}%` : label;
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

function showLossTile({ status, history, timeline, curve }, over) {
  const finite = (values) => (values ?? []).filter(known);
  const [byEpoch, validation] = [finite(history.metrics.loss), finite(history.metrics.val_loss)];
  // The last closed epoch's is steadier than the live loss. Until there are two, only the live one shows a trend.
  const live = status.epochs ? curve.map(([, loss]) => loss) : timeline.loss;
  const losses = byEpoch.length > 1 ? byEpoch : finite([...live, status.loss ?? byEpoch[0]]);
  const [first, last] = [losses[0], losses.at(-1)];
  if (!known(last)) return showTile("tile-loss", NONE, over ? "none was reported" : "nothing trained yet");
  const trend = last !== first && `${last < first ? "↓ from" : "↑ from"} ${figure(first, 3)}`;
  const detail = joined(trend, validation.length && `validation ${figure(validation.at(-1))}`);
  showTile("tile-loss", figure(last), detail || "the first value", last > first ? "warn" : "");
}

function showTimeTile({ status, ending }, over, trouble) {
  const { epochs, completion, seconds, seconds_left: left } = status;
  const [title, bar] = ["h2", "progress"].map((tag) => byId("tile-time").querySelector(tag));
  bar.value = completion;
  bar.hidden = !epochs;
  if (over || !epochs) {
    write(title, ending ? "Took" : "Running for");
    const done = epochs ? `${whole(status.epoch)} of ${counted(epochs, "epoch")}` : counted(status.epoch, "epoch");
    return showTile("tile-time", duration(seconds), joined(done, !epochs && "no planned end"));
  }
  write(title, "Time left");
  const where = `epoch ${whole(Math.min(status.epoch + 1, epochs))} of ${whole(epochs)}`;
  const end = known(left) && !trouble && left > 60 && `ends ${timeOfDay(new Date(Date.now() + left * 1000))}`;
  // Seconds would only flicker, in a forecast of many minutes.
  const rounded = left > 300 ? Math.round(left / 60) * 60 : left;
  showTile("tile-time", duration(rounded), joined(`${Math.floor(completion * 100)}%`, where, end));
}

function showWorkersTile({ status, timeline }, over) {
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
  showTile("tile-workers", value, joined(state, rate > 0 && `${whole(rate)} rows/s`));
}

function showRefusedTile({ status: { pushes: ofWeights, row_pushes: ofRows, rollbacks, events } }) {
  const pushes = Object.fromEntries(Object.entries(ofWeights).map(([outcome, count]) => [outcome, count + ofRows[outcome]]));
  const lost = events.filter((one) => one.kind === "round_failed").length;
  const detail = joined(
    `${whole(pushes.applied)} applied`,
    pushes.clipped && `${whole(pushes.clipped)} clipped`,
    pushes.duplicate && `${whole(pushes.duplicate)} repeated`,
    lost && `${counted(lost, "round")} lost`,
    rollbacks && counted(rollbacks, "rollback"),
  );
  showTile("tile-refused", whole(pushes.rejected), detail, pushes.rejected || rollbacks ? "bad" : "");
}
