// The money: totals, pools, who spent it, and budgets.

import { bar, byId, chip, element, fill, name, prose } from "./dom.js";
import { TIER_TONES, count, dollars, percent, plural } from "./format.js";

/** @import { Cost, Row, Status, Workload } from "./api.js" */

const HOURS_IN_A_MONTH = 730;
const MAX_ROWS = 200;
const NEARLY_SPENT = 0.8;

/** What the breakdown can be grouped by. */
export const GROUPINGS = { workload: "Workload", owner: "Owner", model: "Model", key: "Key", user: "User", tag: "Tags" };

/**
 * @param {Cost} cost
 * @param {Status | null} status `null` for a viewer of one workload
 */
export function showFigures(cost, status) {
  const saved = cost.response_cache_saved_usd + cost.prefix_cache_saved_usd;
  const unpadded = cost.used_usd_per_million_tokens === null ? "no tokens yet" : `${dollars(cost.used_usd_per_million_tokens)} with no idle time`;
  const figures = [
    ["Billed", dollars(cost.billed_usd), `${plural(cost.requests, "request")}, ${plural(cost.input_tokens + cost.output_tokens, "token")}`],
    ["Used", dollars(cost.used_usd), `${percent(cost.utilization)} utilization`],
    ["Idle", dollars(cost.idle_usd), `${dollars(cost.unallocated_usd)} unallocated`],
    ["Per million tokens", dollars(cost.usd_per_million_tokens), unpadded],
    ["Saved by caches", dollars(saved), `${dollars(cost.prefix_cache_saved_usd)} on prefixes`],
    ["Failed or refused", count(cost.failed_requests), `${percent(cost.failed_requests / (cost.requests || 1))} of requests`],
    ...(status ? [["An hour, now", dollars(status.hourly_usd), hourlyNote(status)]] : []),
  ];
  const card = (/** @type {string[]} */ [title, value, note]) => {
    const figure = element("strong", value);
    figure.style.setProperty("--letters", String(value.length));
    return element(".card", element("span", title), figure, element("span.quiet", note));
  };
  const unpriced = cost.pools.filter((pool) => pool.billed_usd === 0 && (pool.machine_seconds > 0 || pool.tier === "per-token")).map(({ pool }) => pool);
  const why = `No price is set for ${unpriced.join(", ")}, so that counts as $0. Set \`hourly_usd\`, or an upstream's token prices, in \`models.toml\`.`;
  byId("figures").replaceChildren(...figures.map(card), unpriced.length > 0 ? element("p.quiet", ...prose(why)) : "");
}

/** @param {Status} status */
function hourlyNote({ hourly_usd, upstream_hourly_usd, max_hourly_usd }) {
  const scope = upstream_hourly_usd > 0 ? ", not counting upstreams" : "";
  return max_hourly_usd === null ? `${dollars(hourly_usd * HOURS_IN_A_MONTH)} a month` : `limit ${dollars(max_hourly_usd)}${scope}`;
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
 * @param {Workload[]} workloads
 */
export function showBreakdown({ rows }, grouping, workloads) {
  const key = /** @type {keyof typeof GROUPINGS} */ (grouping);
  const owners = new Map(workloads.map((workload) => [workload.name, workload.owner]));
  const largest = Math.max(...rows.slice(0, MAX_ROWS).map((row) => row.allocated_usd));
  const line = (/** @type {Row} */ row) => {
    const label = element("td", name(row[key] ?? `(no ${key})`), element(".quiet", owners.get(row.workload ?? "") ?? ""));
    const idle = { name: "idle", share: (row.allocated_usd - row.used_usd) / largest, tone: "idle" };
    const cells = [
      count(row.requests),
      element(row.failed_requests > 0 ? "span.bad" : "span", count(row.failed_requests)),
      count(row.input_tokens + row.output_tokens),
      dollars(row.usd_per_million_tokens),
      dollars(row.used_usd),
      element("b", dollars(row.allocated_usd)),
      bar({ name: "used", share: row.used_usd / largest, tone: "used" }, idle),
    ];
    return element("tr", label, ...cells.map((cell) => element("td", cell)));
  };
  const titles = [GROUPINGS[key], "Requests", "Failed", "Tokens", "Per million", "Used", "With idle", ""];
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
    const override = budget.override_usd > 0 ? `, plus an override of ${dollars(budget.override_usd)}` : "";
    const amounts = `${dollars(budget.spent_usd)} of ${dollars(budget.usd)} a ${budget.per}${override}`;
    const other = budget.counts === "used" ? `${dollars(budget.allocated_usd)} with idle` : `${dollars(budget.used_usd)} without idle`;
    return element(
      ".meter",
      element(".pair", name(budget.name), element("span.name.quiet", budget.owner ?? ""), chip(verdict, tone)),
      bar({ name: "spent", share: budget.share, tone }),
      element("p.quiet", amounts),
      element("p.quiet", `${other} · forecast for the month ${dollars(budget.month_forecast_usd)}`),
    );
  });
  fill("budgets", meters, "No workload has a budget.");
}
