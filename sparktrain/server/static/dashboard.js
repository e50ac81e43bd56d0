// Draws the data that came with the page. Unless that is a saved report, it then keeps asking for more.

const ANSWER_SECONDS = 30;
const RETRY_SECONDS = 3;
const HIDDEN_SECONDS = 2;

let data = JSON.parse(byId("data").textContent);
let trouble = null;

function show() {
  const over = Boolean(data.ending || data.status.closed);
  showHeader(data, trouble);
  for (const part of [showLossTile, showTimeTile, showWorkersTile, showRefusedTile]) part(data, over, trouble);
  for (const part of [showCurves, showWorkers, showLoad, showEvents, showCheckpoints]) part(data, over);
  for (const part of [showTables, showTensors]) part(data);
}

async function follow() {
  const address = new URL(location.href);
  const token = address.searchParams.get("token");
  // Relative, for a proxy's prefix, which may have been typed without its last slash.
  const base = address.pathname.replace(/\/?$/, "/");
  for (const link of byId("routes").children) link.href = address.origin + base + link.dataset.route;
  byId("routes").hidden = false;

  const ask = (query) =>
    fetch(`${address.origin}${base}dashboard.json${query}`, {
      headers: { "Sparktrain-Watching": "1" },
      signal: AbortSignal.timeout(ANSWER_SECONDS * 1000),
    });
  let [query, heard] = ["", new Date()];

  for (;;) {
    let reply;
    try {
      reply = await ask(query);
      // A frame, or a browser that takes no cookies, has to go on showing the token.
      if (reply.status === 401 && token && !query) reply = await ask((query = `?token=${encodeURIComponent(token)}`));
      if (!reply.ok) throw new Error(`HTTP ${reply.status}`);
      [data, trouble, heard] = [await reply.json(), null, new Date()];
      if (!query && new URLSearchParams(location.search).has("token")) {
        address.searchParams.delete("token"); // The cookie works, so keep the token out of screenshots.
        history.replaceState(null, "", address);
      }
    } catch {
      if (data.status.closed) return; // The run has ended, and the page shows how.
      const cause = reply?.status === 401 ? "Another run has this address now." : "The server does not answer.";
      const shown = `This is how things stood at ${heard.toLocaleTimeString()}.`;
      trouble = `${cause} ${shown} If the fit has ended, its report has the rest.`;
    }
    // A hidden tab only keeps its title fresh.
    if (document.hidden) showHeader(data, trouble);
    else show();
    const pause = Math.max(data.refresh_seconds, trouble ? RETRY_SECONDS : 0, document.hidden ? HIDDEN_SECONDS : 0);
    await new Promise((resume) => setTimeout(resume, pause * 1000));
  }
}

byId("log").addEventListener("change", show);
byId("metric-name").addEventListener("change", show);
document.addEventListener("visibilitychange", show);
show();
if (!data.ending) follow();
