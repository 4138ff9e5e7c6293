// The admin API. Paths are relative, so the page works under a proxy's prefix.

/**
 * @typedef {{ billed_usd: number, used_usd: number, idle_usd: number, unallocated_usd: number, utilization: number,
 *   machine_seconds: number }} Bill
 * @typedef {{ requests: number, failed_requests: number, input_tokens: number, output_tokens: number, used_usd: number,
 *   allocated_usd: number, usd_per_million_tokens: number | null, used_usd_per_million_tokens: number | null,
 *   response_cache_saved_usd: number, prefix_cache_saved_usd: number }} Figures
 * @typedef {Figures & Partial<Record<"workload" | "owner" | "model" | "key" | "user" | "tag", string | null>>} Row
 * @typedef {Bill & Figures & { pools: (Bill & { pool: string, tier: string })[], rows: Row[] }} Cost
 * @typedef {{ per: string, action: string, counts: string, usd: number, override_usd: number, limit_usd: number, spent_usd: number,
 *   used_usd: number | null, allocated_usd: number | null, month_forecast_usd: number | null }} Budget
 * @typedef {{ name: string, owner: string | null, budget: Budget | null }} Workload
 * @typedef {{ at: string, action: string, subject: string, reason: string }} Decision
 * @typedef {{ at: string, seconds: number, input_tokens: number, output_tokens: number, billed_usd: number,
 *   used_usd: number, machines: Record<string, number> }} Point
 * @typedef {{ step_seconds: number, points: Point[], decisions: Decision[] }} History
 * @typedef {Record<"weights_bytes" | "scratch_bytes" | "kv_used_bytes" | "kv_free_bytes", number>} Memory
 * @typedef {{ reading: number, writing: number, idle: number, batch: number | null, limit: string }} Activity
 * @typedef {{ index: number, utilization: number | null, power_watts: number | null }} Gpu
 * @typedef {{ id: string, tier: string, state: string, device: string | null, gpus: Gpu[], models: string[], sequences: number,
 *   hourly_usd: number | null, memory_bytes: number | null, memory: Memory | null, last_minute: Activity | null,
 *   problem: string | null }} Worker
 * @typedef {{ name: string, problem?: string | null }} Named
 * @typedef {{ id: string, url: string, tier: string, state: string, hourly_usd: number | null, running: number,
 *   problem: string | null, last_failure: string | null }} Server
 * @typedef {{ name: string, servers: Server[], queued: number }} Upstream
 * @typedef {{ hourly_usd: number, upstream_hourly_usd: number, max_hourly_usd: number | null, workers: Worker[], pools: Named[], upstreams: Upstream[],
 *   departing: Worker[], splits: (Named & { dropped: Record<string, string> })[], adapters: (Named & { base: string })[],
 *   models: (Named & { task: string, running: number, queued: number })[],
 *   registry: { problem: string | null, needs_restart: string[] }, ledger: { problem: string | null, outage: string | null } }} Status
 * @typedef {{ role: string, workload: string | null }} Operator
 * @typedef {{ billed_usd: number, forecast_usd: number,
 *   workloads: { workload: string, allocated_usd: number, forecast_allocated_usd: number }[] }} Forecast
 * @typedef {{ summary: string, monthly_saving_usd: number, evidence: string, edit: string, verify: string | null }} AdviceItem
 * @typedef {{ advice: AdviceItem[], notes: string[], pending?: boolean }} Advice
 * @typedef {{ at: string, actor: string, action: string, subject: string, detail: string }} Change
 */

const STORED_KEY = "aloft-admin-key";

export class Refused extends Error {}

export const session = {
  isOpen: () => sessionStorage.getItem(STORED_KEY) !== null,
  /** @param {string} key */
  open: (key) => sessionStorage.setItem(STORED_KEY, key),
  close: () => sessionStorage.removeItem(STORED_KEY),
};

/**
 * @param {string} path
 * @param {RequestInit & { headers?: Record<string, string> }} options
 */
export async function call(path, options) {
  const key = sessionStorage.getItem(STORED_KEY) ?? "";
  // The browser would refuse to put anything else into a header.
  if (!/^[!-~]+$/.test(key)) throw new Refused();
  const response = await fetch(`admin/${path}`, { ...options, headers: { ...options.headers, authorization: `Bearer ${key}` } });
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message ?? `the gateway answered ${response.status}`;
  if (response.status === 401) throw new Refused(/revoked|expired/.test(message) ? `The gateway says: ${message}.` : "");
  throw new Error(message);
}

/**
 * @param {string} path
 * @param {AbortSignal} signal
 */
export async function read(path, signal) {
  return (await call(path, { signal })).json();
}
