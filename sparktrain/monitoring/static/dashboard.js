// Draws the data that came with the page. Unless that is a saved report, it then keeps asking for more.

const ANSWER_SECONDS = 30;
const LATE_SECONDS = 5; // A cut link or a frozen server gives no error, so only the wait tells.
const RETRY_SECONDS = 3;
const HIDDEN_SECONDS = 2;

let data = JSON.parse(byId("data").textContent);
let trouble = null;

function show() {
  const over = Boolean(data.ending || data.status.closed);
  showHeader(data, trouble);
  for (const part of [showLossTile, showTimeTile, showWorkersTile, showRefusedTile]) part(data, over, trouble);
  for (const part of [showCurves, showWorkers, showLoad, showEvents, showCheckpoints]) part(data, over, trouble);
  for (const part of [showServers, showTables, showTensors]) part(data);
}

async function follow() {
  const address = new URL(location.href);
  const token = address.searchParams.get("token");
  // Relative, for a proxy's prefix, which may have been typed without its last slash.
  const base = address.pathname.replace(/\/?$/, "/");
  for (const link of byId("routes").children) link.href = address.origin + base + link.dataset.route;
  byId("routes").hidden = false;

  // A name of its own, so that the driver can tell when every open page has heard the ending.
  const headers = { "Sparktrain-Watching": crypto.getRandomValues(new Uint32Array(2)).join("-") };
  let [credentials, heard, holding] = [{}, new Date(), false];
  const ask = (fields, signal) => {
    const query = new URLSearchParams({ ...credentials, ...fields });
    return fetch(`${address.origin}${base}dashboard.json?${query}`, { headers, signal });
  };

  /** The server answers this when the run ends. Timers would not do: a hidden tab's may fire only once a minute. */
  async function holdForEnding() {
    holding = true;
    try {
      const last = await (await ask({ hold: 1 })).json();
      if (last.ending) {
        [data, trouble] = [last, null];
        return show();
      }
      // Newer tabs needed the connection. This one asks again once somebody looks at it.
      await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
    } catch {
      // The next look finds out what has become of the server.
    }
    holding = false;
  }

  function loseContact(cause = "The server does not answer.") {
    const shown = `This is how things stood at ${heard.toLocaleTimeString()}.`;
    if (!data.ending) trouble = `${cause} ${shown} If the fit has ended, its report has the rest.`;
    show();
  }

  while (!data.ending) {
    let reply, fresh;
    const late = setTimeout(loseContact, LATE_SECONDS * 1000);
    try {
      const signal = AbortSignal.timeout(ANSWER_SECONDS * 1000);
      reply = await ask({}, signal);
      // A frame, or a browser that takes no cookies, has to go on showing the token.
      if (reply.status === 401 && token && !credentials.token) reply = await ask((credentials = { token }), signal);
      if (reply.ok) fresh = await reply.json();
    } catch {
      // There is no fresh data, which is handled below.
    }
    clearTimeout(late);
    if (data.ending) return; // It came while this look was under way.
    if (fresh) {
      [data, trouble, heard] = [fresh, null, new Date()];
      if (!holding && !data.ending) holdForEnding();
      if (!credentials.token && new URLSearchParams(location.search).has("token")) {
        address.searchParams.delete("token"); // The cookie works, so keep the token out of screenshots.
        history.replaceState(null, "", address);
      }
      // A hidden tab only keeps its title fresh.
      if (document.hidden) showHeader(data, trouble);
      else show();
    } else {
      loseContact(reply?.status === 401 ? "Another run has this address now." : undefined);
    }
    const pause = Math.max(data.refresh_seconds, trouble ? RETRY_SECONDS : 0, document.hidden ? HIDDEN_SECONDS : 0);
    await new Promise((resume) => setTimeout(resume, pause * 1000));
  }
}

byId("log").addEventListener("change", show);
byId("metric-name").addEventListener("change", show);
document.addEventListener("visibilitychange", show);
show();
if (!data.ending) follow();
