// The machines: what was decided, and how each worker is doing.

import { bar, byId, chip, element, fill, legend, name, prose } from "./dom.js";
import { TIER_TONES, bytes, clock, dollars, percent, plural } from "./format.js";

/** @import { Activity, Decision, Gpu, Memory, Server, Status, Upstream, Worker } from "./api.js" */

const MAX_WORKERS = 60;
/** @type {Record<string, string>} */
const ACTION_TONES = { launch: "teal", adopt: "teal", drain: "amber", replace: "amber", hold: "amber", lost: "red", orphan: "red", failing: "red", trouble: "red" };
/** @type {Record<string, string[]>} */
const LIMITS = {
  demand: ["demand", "It has time to spare."],
  bandwidth: ["memory bandwidth", "Its batches are small, so more requests would cost little."],
  compute: ["compute", "It is full: add machines, or lower the precision."],
  seats: ["batch size", "Requests wait for a place in the batch: raise batch_sequences."],
  kv_cache: ["KV cache", "Requests wait for memory: give it more, or set kv_precision to q8."],
};

/** @param {Decision[]} decisions */
export function showDecisions(decisions) {
  const item = (/** @type {Decision} */ { at, action, subject, reason }) =>
    element(
      "li",
      element(".pair", chip(action, ACTION_TONES[action] ?? "quiet"), name(subject), element("time.quiet", clock(at, 0))),
      element("p.quiet", ...prose(reason)),
    );
  fill("decisions", decisions.map(item), "Nothing was decided in this period.");
}

/**
 * @param {Memory} memory
 * @param {number} budget
 */
function memoryMeter(memory, budget) {
  const part = (/** @type {string} */ label, /** @type {number} */ size, /** @type {string} */ tone) => ({ name: `${label} ${bytes(size)}`, share: size / budget, tone });
  const parts = [
    part("weights", memory.weights_bytes, "used"),
    part("scratch", memory.scratch_bytes, "soft"),
    part("KV in use", memory.kv_used_bytes, "teal"),
    part("KV free", memory.kv_free_bytes, "idle"),
  ];
  return element("", element(".pair", "Memory", element("span.quiet", bytes(budget))), bar(...parts), legend(...parts));
}

/** @param {Activity} activity */
function timeMeter({ reading, writing, idle, batch }) {
  const part = (/** @type {string} */ label, /** @type {number} */ share, /** @type {string} */ tone) => ({ name: `${label} ${percent(share)}`, share, tone });
  const parts = [part("prefill", reading, "used"), part("decode", writing, "teal"), part("idle", idle, "idle")];
  return element("", element(".pair", "Time", element("span.quiet", batch === null ? "" : `mean batch ${batch}`)), bar(...parts), legend(...parts));
}

/** @param {Gpu} gpu */
function gpuLine({ index, utilization, power_watts }) {
  const figures = [utilization === null ? "" : `${percent(utilization)} busy`, power_watts === null ? "" : `${Math.round(power_watts)} W`];
  return element(".pair", `GPU ${index}`, element("span.quiet", figures.filter(Boolean).join(" · ")));
}

/** @param {Worker} worker */
function workerCard({ id, tier, state, device, gpus, models, hourly_usd, memory, memory_bytes, last_minute, problem }) {
  const title = element(".pair", name(id), chip(tier, TIER_TONES[tier]), element("span.quiet", hourly_usd === null ? "" : `${dollars(hourly_usd)} an hour`));
  const card = element("article.worker", element("", title, element("p.quiet", [state, device, ...models].filter(Boolean).join(" · "))));
  if (state === "lost") card.append(element("p.bad", "It is not connected, and may still be billed."));
  if (problem) card.append(element("p.bad", ...prose(problem)));
  if (memory && memory_bytes && last_minute) {
    const [limit, advice] = LIMITS[last_minute.limit];
    const verdict = element("p", "Limited by ", element("b", limit), ". ", element("span.quiet", advice));
    card.append(memoryMeter(memory, memory_bytes), timeMeter(last_minute), ...gpus.map(gpuLine), verdict);
  }
  return card;
}

/**
 * The servers that are being billed by the hour. Several models may share one.
 * @param {Upstream[]} upstreams
 * @returns {Worker[]}
 */
function hourlyServers(upstreams) {
  const billed = upstreams.flatMap(({ servers }) => servers).filter(({ hourly_usd, state }) => hourly_usd !== null && state !== "drained");
  return [...new Map(billed.map((server) => [server.id, server])).values()].map(({ id, url, tier, state, hourly_usd, problem }) => {
    const models = upstreams.filter(({ servers }) => servers.some((server) => server.id === id)).map((upstream) => upstream.name);
    return { id, tier, state: problem ? "ejected" : state, device: url, gpus: [], models, sequences: 0, hourly_usd, memory_bytes: null, memory: null, last_minute: null, problem };
  });
}

/** @param {Status} status */
export function showWorkers({ workers: own, departing, upstreams, models }) {
  const workers = [...departing, ...own, ...hourlyServers(upstreams)];
  const total = (/** @type {"running" | "queued"} */ field) => models.reduce((sum, model) => sum + model[field], 0);
  byId("summary").textContent = `${plural(workers.length, "worker")} · ${total("running")} running · ${total("queued")} queued`;
  const rest = workers.length > MAX_WORKERS ? [element("p.empty", ...prose(`And ${workers.length - MAX_WORKERS} more, which \`aloft status\` lists.`))] : [];
  fill("workers", [...workers.slice(0, MAX_WORKERS).map(workerCard), ...rest], "There are no workers.");
}

/** @param {Status} status */
export function showUpstreams({ upstreams }) {
  const line = (/** @type {Server} */ { url, state, running, problem, last_failure }) =>
    element(
      "",
      element(".pair", name(url), chip(problem ? "ejected" : state, problem ? "red" : "teal"), element("span.quiet", `${running} running`)),
      problem ? element("p.bad", ...prose(problem)) : element("p.quiet", ...prose(last_failure ? `Its last failure: ${last_failure}` : "")),
    );
  const card = (/** @type {Upstream} */ upstream) =>
    element("article.worker", element(".pair", name(upstream.name), element("span.quiet", `${upstream.queued} queued`)), ...upstream.servers.map(line));
  byId("upstreams-card").hidden = upstreams.length === 0;
  fill("upstreams", upstreams.map(card), "");
}

/** @param {Status} status */
export function showProblems({ ledger, registry, pools, models, upstreams, splits }) {
  const problems = [
    ledger.problem && `Requests are refused, because the ledger cannot be written: ${ledger.problem}`,
    ledger.outage && `The database is away, so spend is not up to date. Requests are still served: ${ledger.outage}`,
    registry.needs_restart.length > 0 && `These changes take a restart: ${registry.needs_restart.join(", ")}`,
    ...pools.map((pool) => pool.problem && `Pool ${pool.name}: ${pool.problem}`),
    ...models.map((model) => model.problem && `Model ${model.name} is held back: ${model.problem}`),
    ...upstreams.map(({ name, servers }) => servers.every(({ problem }) => problem) && `Upstream ${name} has no server that works: ${servers[0]?.problem}`),
    ...splits.flatMap((split) => Object.entries(split.dropped).map(([arm, error]) => `${arm} is taken out of the split ${split.name}: ${error}`)),
  ];
  const notices = problems.flatMap((problem) => (problem ? element("", ...prose(problem)) : []));
  if (registry.problem) notices.push(element("", "The latest edit of the registry was refused, and the old settings still serve.", element("pre", registry.problem)));
  byId("problems").replaceChildren(...notices);
}
