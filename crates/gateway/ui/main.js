// Signing in, and keeping the page up to date.

import { Refused, read, session } from "./api.js";
import { showHistory } from "./charts.js";
import { byId, element, prose, tabs } from "./dom.js";
import { problemsIn, showDecisions, showWorkers } from "./fleet.js";
import { offerModels, offerWorkloads } from "./playground.js";
import { GROUPINGS, showBreakdown, showBudgets, showFigures, showPools } from "./spend.js";

const REFRESH_MS = 5_000;
/** A slow ledger is asked less often: for at most one part in this many of the time. */
const REST_RATIO = 10;
const PERIODS = { "15min": "15 min", "1h": "1 hour", "24h": "24 hours", "7d": "7 days", "30d": "30 days", month: "This month" };

const period = tabs("periods", PERIODS, "1h", refresh);
const grouping = tabs("groupings", GROUPINGS, "workload,owner", refresh);
/** Counts refreshes, so that a slow one cannot overwrite a later one. */
let latest = 0;
let timer = 0;

/** @param {string} refusal */
function askForKey(refusal) {
  session.close();
  [byId("dashboard").hidden, byId("sign-in").hidden, byId("refusal").textContent] = [true, false, refusal];
  byId("key").focus();
}

/** @param {string[]} problems */
function showProblems(problems) {
  [byId("dashboard").hidden, byId("sign-in").hidden] = [false, true];
  byId("problems").replaceChildren(...problems.map((problem) => element("p", ...prose(problem))));
}

async function refresh() {
  clearTimeout(timer);
  const [own, started, since, by] = [++latest, performance.now(), period(), grouping()];
  try {
    const status = await read("status");
    if (own !== latest) return;
    // These need no database, so they are shown whatever becomes of the rest.
    showProblems(problemsIn(status));
    showWorkers(status);
    offerModels(status);
    // With no figures to keep on show, there would only be empty frames.
    document.body.classList.toggle("no-ledger", status.ledger.outage !== null && !byId("figures").hasChildNodes());
    if (status.ledger.outage === null) {
      const paths = [`cost?since=${since}&by=${by}`, `history?since=${since}`, "workloads"];
      const [cost, history, { workloads }] = await Promise.all(paths.map(read));
      if (own !== latest) return;
      showFigures(cost, status);
      showPools(cost);
      showBreakdown(cost, by);
      showBudgets(workloads);
      showHistory(history);
      showDecisions(history.decisions);
      offerWorkloads(workloads);
    }
  } catch (error) {
    if (own !== latest) return;
    if (error instanceof Refused) return askForKey("That is not this gateway's admin key.");
    showProblems([`This page is not up to date: ${/** @type {Error} */ (error).message}`]);
  }
  timer = setTimeout(() => document.hidden || refresh(), Math.max(REFRESH_MS, (performance.now() - started) * REST_RATIO));
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const field = /** @type {HTMLInputElement} */ (byId("key"));
  session.open(field.value.trim());
  field.value = "";
  refresh();
});
byId("sign-out").addEventListener("click", () => {
  session.close();
  location.reload();
});
document.addEventListener("visibilitychange", () => !document.hidden && session.isOpen() && refresh());

if (session.isOpen()) refresh();
else askForKey("");
