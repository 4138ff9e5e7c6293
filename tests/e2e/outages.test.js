// The dashboard through a frozen gateway, a database outage and a takeover. Run by test_dashboard.py.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { chownSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { chromium } from "playwright-core";

const { ALOFT_BINARY, CHROMIUM } = process.env;
const ADMIN_KEY = "one-admin-key-for-both";
const NOBODY = 65534;

const listening = async (server) => (await once(server.listen(0, "127.0.0.1"), "listening"), server.address().port);
const reserved = [createServer(), createServer(), createServer(), createServer()];
const [databasePort, deadPort, ...ports] = await Promise.all(reserved.map(listening));
reserved.forEach((server) => server.close());

// PostgreSQL will not run as root.
const [folder, uid] = [mkdtempSync(join(tmpdir(), "aloft-")), process.getuid() || NOBODY];
chownSync(folder, uid, -1);
const programs = execFileSync("pg_config", ["--bindir"], { encoding: "utf8" }).trim();
const postgres = (program, ...words) => execFileSync(join(programs, program), ["-D", "data", ...words], { cwd: folder, uid, stdio: "ignore" });
const startDatabase = () => postgres("pg_ctl", "start", "--log=log", "-o", `-p ${databasePort} -h 127.0.0.1 -k '' -F`);
postgres("initdb", "--username=aloft", "--auth=trust", "--encoding=UTF8", "--no-sync");
startDatabase();

const registry = `[server]\ndatabase = "postgres://aloft@127.0.0.1:${databasePort}/postgres"\n[workloads.search]\n[workloads.ads]
[models.hosted]\nupstream = { url = "http://127.0.0.1:${deadPort}/v1", retries = 0 }\nhourly_usd = 999999\n`;
writeFileSync(join(folder, "models.toml"), registry);
const gateways = [];
async function startGateway() {
  const [number, env] = [gateways.length, { ...process.env, ALOFT_ADMIN_KEY: ADMIN_KEY }];
  gateways.push(spawn(ALOFT_BINARY, ["serve", "--listen", `127.0.0.1:${ports[number]}`, "--data-dir", `data-${number}`], { cwd: folder, env, stdio: "ignore" }));
  while (!(await fetch(`http://127.0.0.1:${ports[number]}/${number === 0 ? "ready" : "health"}`).catch(() => null))?.ok) await sleep(100);
}

/** Like a load balancer, it sends each connection to the first gateway that is alive. */
const balancer = createServer((client) => {
  const server = connect(ports[gateways[0].killed && gateways[0].signalCode ? 1 : 0], "127.0.0.1");
  for (const socket of [client, server]) socket.on("error", () => [client, server].forEach((each) => each.destroy()));
  client.pipe(server).pipe(client);
});
const address = `http://127.0.0.1:${await listening(balancer)}`;
const browser = await chromium.launch({ executablePath: CHROMIUM });
const page = await browser.newPage({ viewport: { width: 1280, height: 700 } });
after(async () => {
  await browser.close();
  gateways.forEach((gateway) => gateway.kill("SIGKILL"));
  balancer.close().unref();
  postgres("pg_ctl", "stop", "--mode=immediate");
  rmSync(folder, { recursive: true });
});

const post = (path, body) => fetch(`${address}/admin/${path}`, { method: "POST", headers: { authorization: `Bearer ${ADMIN_KEY}` }, body: JSON.stringify(body) });
const shows = (id, text) => page.locator(`#${id}`).filter({ hasText: text }).waitFor();
const becomes = (gateway, ledger) => page.waitForSelector(`body[data-gateway=${gateway}][data-ledger=${ledger}]`, { timeout: 60_000 });
async function signIn(key) {
  await page.goto(`${address}/ui`);
  await page.fill("#key", key);
  await page.press("#key", "Enter");
  await becomes("live", "live");
}

test("a dead upstream, failed requests, the forecast, advice and events are shown, and large figures fit", async () => {
  await startGateway();
  for (const workload of ["search", "ads", "ads"]) await post(`playground?workload=${workload}`, { model: "hosted", messages: [{ role: "user", content: "hi" }] });
  await post("keys", { workload: "ads" });
  await signIn(ADMIN_KEY);
  await shows("problems", "Upstream hosted has no server that works");
  await shows("upstreams", "ejected");
  await shows("figures", /Failed or refused\s*3/);
  await shows("forecast", /In all\$[\d,]+/);
  await shows("advice", "too little history");
  await shows("events", "admin key: an API key of ads");
  assert.ok(await page.$$eval("#figures .card", (cards) => cards.every((card) => card.scrollWidth <= card.clientWidth)));
});

test("a refused edit is shown with its place", async () => {
  writeFileSync(join(folder, "models.toml"), registry.replace("999999", "0,10"));
  await shows("problems", /old settings still serve.*models\.toml:7/s);
  writeFileSync(join(folder, "models.toml"), registry);
});

test("a frozen gateway is marked wherever the reader is, and no old figure gets a new label", async () => {
  await page.locator("#events").scrollIntoViewIfNeeded();
  gateways[0].kill("SIGSTOP");
  await becomes("stale", "stale");
  await shows("stale", /does not answer\. The last update was at \d\d:\d\d:\d\d/);
  assert.ok(await page.$eval("#stale", (banner) => banner.getBoundingClientRect().top < innerHeight && banner.getBoundingClientRect().top > 0));
  await page.click("#periods >> text=7 days");
  assert.equal(await page.locator("#figures strong").first().isVisible(), false);
  gateways[0].kill("SIGCONT");
  await becomes("live", "live");
});

test("through a database outage only spend is stale", async () => {
  postgres("pg_ctl", "stop", "--mode=fast");
  await becomes("live", "stale");
  await shows("stale", "Spend is not up to date");
  startDatabase();
  await becomes("live", "live");
});

test("after a takeover the page is live again, with the same books", async () => {
  await startGateway();
  gateways[0].kill("SIGKILL");
  await becomes("stale", "stale");
  await becomes("live", "live");
  await shows("figures", "3 requests");
});

test("a team's viewer sees that team alone, and has no playground", async () => {
  const { key } = await (await post("keys", { workload: "search", role: "viewer" })).json();
  await page.click("#sign-out");
  await signIn(key);
  await shows("figures", "1 request,");
  assert.doesNotMatch(await page.innerText("#dashboard"), /\bads\b|Playground|Workers/);
});
