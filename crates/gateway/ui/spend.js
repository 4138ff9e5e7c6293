// The money: totals, pools, who spent it, and budgets.

import { bar, byId, chip, element, fill, name, prose } from "./dom.js";
import { TIER_TONES, count, dollars, percent, plural } from "./format.js";

/** @import { Cost, Row, Status, Workload } from "./api.js" */

const HOURS_IN_A_MONTH = 730;
const MAX_ROWS = 200;
const NEARLY_SPENT = 0.8;

/** What the breakdown can be grouped by. A workload's row also names its owner. */
export const GROUPINGS = { "workload,owner": "Workload", owner: "Owner", model: "Model", tag: "Tags" };

/**
 * @param {Cost} cost
 * @param {Status} status
 */
export function showFigures(cost, status) {
  const saved = cost.response_cache_saved_usd + cost.prefix_cache_saved_usd;
  const scope = status.upstream_hourly_usd > 0 ? ", not counting upstreams" : "";
  const cap = status.max_hourly_usd === null ? `${dollars(status.hourly_usd * HOURS_IN_A_MONTH)} a month` : `limit ${dollars(status.max_hourly_usd)}${scope}`;
  const unpadded = cost.used_usd_per_million_tokens === null ? "no tokens yet" : `${dollars(cost.used_usd_per_million_tokens)} with no idle time`;
  const figures = [
    ["Billed", dollars(cost.billed_usd), `${plural(cost.requests, "request")}, ${plural(cost.input_tokens + cost.output_tokens, "token")}`],
    ["Used", dollars(cost.used_usd), `${percent(cost.utilization)} utilization`],
    ["Idle", dollars(cost.idle_usd), `${dollars(cost.unallocated_usd)} unallocated`],
    ["Per million tokens", dollars(cost.usd_per_million_tokens), unpadded],
    ["Saved by caches", dollars(saved), `${dollars(cost.prefix_cache_saved_usd)} on prefixes`],
    ["An hour, now", dollars(status.hourly_usd), cap],
  ];
  const card = (/** @type {string[]} */ [title, value, note]) => element(".card", element("span", title), element("strong", value), element("span.quiet", note));
  byId("figures").replaceChildren(...figures.map(card));
}

/** @param {Cost} cost */
export function showPools({ pools }) {
  const meters = pools.toSorted((a, b) => b.billed_usd - a.billed_usd).map((pool) =>
    element(
      ".meter",
      element(".pair", name(pool.pool), chip(pool.tier, TIER_TONES[pool.tier] ?? "quiet"), element("b", dollars(pool.billed_usd))),
      bar({ name: "used", share: pool.utilization, tone: "used" }, { name: "idle", share: 1 - pool.utilization, tone: "idle" }),
      element(".pair", element("span.quiet", `${percent(pool.utilization)} used`), element("span.quiet", `${dollars(pool.idle_usd)} idle`)),
    ),
  );
  fill("pools", meters, "No machine ran in this period.");
}

/**
 * @param {Cost} cost
 * @param {string} grouping
 */
export function showBreakdown({ rows }, grouping) {
  const [key, detail] = /** @type {("workload" | "owner" | "model" | "tag")[]} */ (grouping.split(","));
  const largest = Math.max(...rows.slice(0, MAX_ROWS).map((row) => row.allocated_usd));
  const line = (/** @type {Row} */ row) => {
    const label = element("td", name(row[key] ?? `(no ${key})`), element(".quiet", (detail && row[detail]) ?? ""));
    const idle = { name: "idle", share: (row.allocated_usd - row.used_usd) / largest, tone: "idle" };
    const cells = [
      count(row.requests),
      count(row.input_tokens + row.output_tokens),
      dollars(row.usd_per_million_tokens),
      dollars(row.used_usd),
      element("b", dollars(row.allocated_usd)),
      bar({ name: "used", share: row.used_usd / largest, tone: "used" }, idle),
    ];
    return element("tr", label, ...cells.map((cell) => element("td", cell)));
  };
  const titles = [Reflect.get(GROUPINGS, grouping), "Requests", "Tokens", "Per million", "Used", "With idle", ""];
  const note = rows.length > MAX_ROWS ? [`The dearest ${MAX_ROWS} of ${rows.length}. \`aloft cost\` lists them all.`] : [];
  const notes = (rows.length === 0 ? ["No request ended in this period."] : note).map((text) =>
    element("tr", Object.assign(element("td", element("p.empty", ...prose(text))), { colSpan: titles.length })),
  );
  byId("breakdown").replaceChildren(
    element("thead", element("tr", ...titles.map((title) => element("th", title)))),
    element("tbody", ...rows.slice(0, MAX_ROWS).map(line), ...notes),
  );
}

/** @param {Workload[]} workloads */
export function showBudgets(workloads) {
  const budgeted = workloads.flatMap(({ budget, ...workload }) =>
    budget ? [{ ...workload, ...budget, share: budget.limit_usd > 0 ? budget.spent_usd / budget.limit_usd : 1 }] : [],
  );
  const meters = budgeted.toSorted((a, b) => b.share - a.share).map((budget) => {
    const tone = budget.share >= 1 ? "red" : budget.share >= NEARLY_SPENT ? "amber" : "teal";
    const verdict = budget.share >= 1 && budget.action === "block" ? "blocked" : percent(budget.share);
    const amounts = `${dollars(budget.spent_usd)} of ${dollars(budget.limit_usd)} a ${budget.per}`;
    return element(
      ".meter",
      element(".pair", name(budget.name), chip(verdict, tone)),
      bar({ name: "spent", share: budget.share, tone }),
      element(".pair", element("span.quiet", budget.owner ?? "no owner"), element("span.quiet", amounts)),
    );
  });
  fill("budgets", meters, "No workload has a budget.");
}
