// Saying how old the figures are, and marking them wherever they are not live.

import { byId } from "./dom.js";
import { clock } from "./format.js";

/** @typedef {{ at: number | null, askedAt: number | null, problem: string | null }} Source */

const STALE_MS = 8_000;
/** Longer than the longest rest between two readings of the ledger. */
const LEDGER_STALE_MS = 70_000;

/** @type {{ gateway: Source, ledger: Source, isForOtherChoice: boolean }} */
export const freshness = {
  gateway: { at: null, askedAt: null, problem: null },
  ledger: { at: null, askedAt: null, problem: null },
  /** The figures are for a period or a grouping that is no longer the chosen one. */
  isForOtherChoice: false,
};

/**
 * @param {number | null} time
 * @param {number} limit
 */
const isOlder = (time, limit) => time !== null && Date.now() - time > limit;

/** @param {number} time */
const second = (time) => clock(new Date(time).toISOString(), 1);

export function showFreshness() {
  const { gateway, ledger, isForOtherChoice } = freshness;
  const ofGateway = gateway.problem ?? (isOlder(gateway.at, STALE_MS) ? "the gateway does not answer" : null);
  const isSlow = isOlder(ledger.askedAt, STALE_MS) || isOlder(ledger.at, LEDGER_STALE_MS);
  const ofLedger = ofGateway ?? ledger.problem ?? (isSlow ? "the ledger is slow to answer" : null);
  document.body.dataset.gateway = ofGateway ? "stale" : "live";
  document.body.dataset.ledger = isForOtherChoice || ledger.at === null ? "absent" : ofLedger ? "stale" : "live";

  const since = ofGateway ? gateway.at : ledger.at;
  const age = since === null ? "" : ` The last update was at ${second(since)}.`;
  const warning = ofLedger ? `${ofGateway ? "This page is" : "Spend is"} not up to date: ${ofLedger}.${age}` : "";
  // A screen reader speaks an alert whenever it is written.
  if (byId("stale").textContent !== warning) byId("stale").textContent = warning;
  byId("updated").textContent = ledger.at === null ? "" : `Updated ${second(ledger.at)}`;
}

setInterval(showFreshness, 1_000);
