// Signing in, and keeping the page up to date.

import { Refused, read, session } from "./api.js";
import { showHistory } from "./charts.js";
import { byId, tabs } from "./dom.js";
import { showDecisions, showProblems, showUpstreams, showWorkers } from "./fleet.js";
import { freshness, showFreshness } from "./freshness.js";
import { showAdvice, showEvents, showForecast } from "./outlook.js";
import { offerModels, offerWorkloads } from "./playground.js";
import { GROUPINGS, showBreakdown, showBudgets, showFigures, showPools } from "./spend.js";

/** @import { Operator, Status } from "./api.js" */

const STATUS_MS = 2_500;
const STATUS_LIMIT_MS = 4_000;
const LEDGER_MS = 5_000;
const LEDGER_LIMIT_MS = 40_000;
/** A slow ledger is asked less often: for one part in this many of the time, and at least once a minute. */
const REST_RATIO = 10;
const LONGEST_REST_MS = 60_000;
const ADVICE_MS = 30_000;
const PERIODS = { "15min": "15 min", "1h": "1 hour", "24h": "24 hours", "7d": "7 days", "30d": "30 days", month: "This month" };

const period = tabs("periods", PERIODS, "1h", choose);
const grouping = tabs("groupings", GROUPINGS, "workload", choose);
const choice = () => `since=${period()}&by=${grouping()}`;

/** @type {Operator | null} */
let operator = null;
/** @type {Status | null} */
let status = null;
/** The reading of the ledger that is under way. @type {AbortController | null} */
let reading = null;
let [ledgerDue, adviceDue, timer, beats] = [0, 0, 0, 0];
/** The choice that the figures on show are for. */
let shown = "";

/** @param {string} refusal */
function askForKey(refusal) {
  session.close();
  reading?.abort();
  [operator, status] = [null, null];
  [byId("dashboard").hidden, byId("sign-in").hidden, byId("refusal").textContent] = [true, false, refusal];
  byId("key").focus();
}

function choose() {
  freshness.isForOtherChoice = shown !== choice();
  reading?.abort();
  [reading, ledgerDue] = [null, 0];
  showFreshness();
  beat();
}

/** Asks how the gateway is, which needs no database. Every other reading follows from an answer to this. */
async function beat() {
  clearTimeout(timer);
  const own = ++beats;
  try {
    const signal = AbortSignal.timeout(STATUS_LIMIT_MS);
    /** @type {Operator} */
    const asking = await read("whoami", signal);
    const latest = asking.workload === null ? await read("status", signal) : null;
    if (own !== beats) return;
    // Another key may see less than the figures that are still on the page.
    if (shown && operator === null) return location.reload();
    [operator, status] = [asking, latest];
    showGateway(asking);
    Object.assign(freshness.gateway, { at: Date.now(), problem: null });
    if (status?.ledger.outage) {
      reading?.abort();
      [freshness.ledger.problem, ledgerDue] = ["the database is away", 0];
    } else if (!reading && Date.now() >= ledgerDue) readLedger();
    if (status && Date.now() >= adviceDue) readAdvice();
  } catch (error) {
    if (own !== beats) return;
    if (error instanceof Refused) return askForKey(`That is not this gateway's admin key, or a viewer's. ${error.message}`);
    reading?.abort();
    [freshness.gateway.problem, ledgerDue] = [described(error), 0];
  }
  [byId("dashboard").hidden, byId("sign-in").hidden] = [false, true];
  showFreshness();
  timer = setTimeout(() => document.hidden || beat(), STATUS_MS);
}

/** @param {Operator} operator */
function showGateway({ role, workload }) {
  document.body.classList.toggle("one-workload", workload !== null);
  byId("open-playground").hidden = role !== "admin";
  if (status === null) return void (byId("summary").textContent = `The workload ${workload}`);
  showProblems(status);
  showWorkers(status);
  showUpstreams(status);
  offerModels(status);
}

async function readLedger() {
  const [own, started, asked, by] = [new AbortController(), Date.now(), choice(), grouping()];
  [reading, freshness.ledger.askedAt] = [own, started];
  const signal = AbortSignal.any([own.signal, AbortSignal.timeout(LEDGER_LIMIT_MS)]);
  try {
    const paths = [`cost?${asked}`, `history?since=${period()}`, "workloads", "forecast", "events"];
    const [cost, history, { workloads }, forecast, { events }] = await Promise.all(paths.map((path) => read(path, signal)));
    signal.throwIfAborted();
    showFigures(cost, status);
    showPools(cost);
    showBreakdown(cost, by, workloads);
    showBudgets(workloads);
    showHistory(history);
    showDecisions(history.decisions);
    showForecast(forecast);
    showEvents(events);
    offerWorkloads(workloads);
    [shown, freshness.isForOtherChoice] = [asked, false];
    Object.assign(freshness.ledger, { at: Date.now(), problem: null });
    ledgerDue = started + Math.min(Math.max(LEDGER_MS, (Date.now() - started) * REST_RATIO), LONGEST_REST_MS);
  } catch (error) {
    if (!own.signal.aborted) freshness.ledger.problem = described(error);
  }
  if (reading === own) [reading, freshness.ledger.askedAt] = [null, null];
  showFreshness();
}

/** The gateway keeps its advice, so asking again costs little. A failure shows in the other readings too. */
async function readAdvice() {
  adviceDue = Date.now() + ADVICE_MS;
  const advice = await read("advice", AbortSignal.timeout(ADVICE_MS)).catch(() => null);
  if (advice) showAdvice(advice);
  if (!advice || advice.pending) adviceDue = 0;
}

/** @param {unknown} error */
function described(error) {
  const { name, message } = /** @type {Error} */ (error);
  return name === "TimeoutError" ? "the gateway does not answer" : name === "TypeError" ? "the gateway cannot be reached" : message;
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const field = /** @type {HTMLInputElement} */ (byId("key"));
  session.open(field.value.trim());
  field.value = "";
  beat();
});
byId("sign-out").addEventListener("click", () => {
  session.close();
  location.reload();
});
document.addEventListener("visibilitychange", () => {
  showFreshness();
  if (!document.hidden && session.isOpen()) beat();
});

if (session.isOpen()) beat();
else askForKey("");
