// Run by test_dashboard.py, which starts the gateway.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { after, afterEach, test } from "node:test";
import { chromium } from "playwright-core";

const { DASHBOARD, ADMIN_KEY, CHROMIUM, MARKUP, REGISTRY_FILE } = process.env;

const browser = await chromium.launch({ executablePath: CHROMIUM });
const page = await browser.newPage({ viewport: { width: 1400, height: 1000 } });
const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("dialog", (dialog) => faults.push(dialog.message()));
page.on("console", (message) => message.text().includes("Content Security Policy") && faults.push(message.text()));
page.on("request", (request) => new URL(request.url()).origin !== new URL(DASHBOARD).origin && faults.push(request.url()));
afterEach(() => assert.deepEqual(faults, []));
after(() => browser.close());

const signIn = async (key) => {
  await page.fill("#key", key);
  await page.press("#key", "Enter");
};
const shows = (id, text) => page.locator(`#${id}`).filter({ hasText: text }).waitFor();

test("nothing is shown without the admin key", async () => {
  await page.goto(DASHBOARD);
  await signIn("a wrong key, with an é");
  await shows("refusal", "not this gateway's admin key");
  assert.equal(await page.isVisible("#dashboard"), false);
  await signIn(ADMIN_KEY.trim());
  await shows("figures", "2 requests");
});

test("every panel has its figures, and the charts add up to the bill", async () => {
  await shows("pools", /local\s*reserved\s*\$0\.\d+/);
  await shows("budgets", "of $10.00 a month");
  await shows("workers", /weights 1\d\d MiB.*prefill.*Limited by/s);
  const [charted, billed] = await page.evaluate(() => [
    Chart.getChart("spend").data.datasets.flatMap((series) => series.data).reduce((sum, usd) => sum + usd),
    Number(document.querySelector("#figures strong").textContent.slice(1)),
  ]);
  assert.ok(Math.abs(charted - billed) < 0.003, `${charted} and ${billed}`);
});

test("markup stays text", async () => {
  await Promise.all(["breakdown", "budgets", "decisions"].map((id) => shows(id, MARKUP)));
  assert.equal(await page.locator("#breakdown .name", { hasText: MARKUP }).count(), 1);
  await page.click("#groupings >> text=Tags");
  await shows("breakdown", `"${MARKUP}"="${MARKUP}"`);
  assert.equal(await page.locator("main img, main b:text('bold')").count(), 0);
});

test("every period loads, and a phone needs no sideways scrolling", async () => {
  await page.click("#periods >> text=30 days");
  await shows("spend-step", "each 6 hours");
  await page.click("#periods >> text=15 min");
  await shows("spend-step", "each 10 seconds");
  await page.setViewportSize({ width: 390, height: 800 });
  await page.waitForFunction(() => document.documentElement.scrollWidth <= 390);
  for (const locator of [page.locator("#periods >> text=This month"), page.locator("#breakdown >> text=With idle")]) {
    const { x, width } = await locator.boundingBox();
    assert.ok(x + width <= 390);
  }
});

test("the playground shows each reply's cost, and bills the workload that is chosen", async () => {
  await page.click("#open-playground");
  await page.selectOption("#chat-model", MARKUP);
  await page.selectOption("#chat-workload", "search");
  await page.fill("#question", `Answer in one word: yes or no? ${MARKUP}`);
  await page.press("#question", "Enter");
  await page.locator("#chat .receipt", { hasText: /^\$0\.\d+ · \d+ tokens in/ }).waitFor({ timeout: 120_000 });
  assert.equal(await page.locator("#playground img").count(), 0);
  await page.click("#close-playground");
  await shows("breakdown", "source=playground");
});

test("a double click sends once, a stopped reply is counted, and a workload that has gone is asked about", async () => {
  await page.click("#open-playground");
  await page.click("#clear-chat");
  await page.fill("#question", "Write a long story about a lighthouse.");
  await page.dblclick("#send");
  await page.locator("#chat .assistant p", { hasText: /\w+ \w+/ }).waitFor({ timeout: 120_000 });
  assert.equal(await page.innerText("#send"), "Stop");
  await page.click("#send");
  await shows("chat", "Stopped.");
  await shows("chat-total", "so far");

  writeFileSync(REGISTRY_FILE, readFileSync(REGISTRY_FILE, "utf8").replace("workloads.search", "workloads.find"));
  await shows("chat-workload", "find");
  await page.fill("#question", "Hello");
  await page.press("#question", "Enter");
  assert.deepEqual([await page.inputValue("#chat-workload"), await page.locator("#chat .user").count()], ["", 1]);
  await page.click("#close-playground");
});

test("signing out forgets the key", async () => {
  await page.click("#sign-out");
  await page.waitForSelector("#key");
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
});
