// The three charts over time, drawn by Chart.js.

import { byId } from "./dom.js";
import { TIER_TONES, clock, count, dollars, step } from "./format.js";

/** @import { Chart as ChartJs, ChartDataset, ChartOptions } from "chart.js" */
/** @import { Decision, History, Point } from "./api.js" */
/** @typedef {ChartDataset<"bar" | "line", (number | null)[]>} Series */

const { Chart } = /** @type {{ Chart: typeof ChartJs }} */ (/** @type {unknown} */ (globalThis));
/** The decisions that change how many machines there are. */
const SCALING = ["launch", "drain", "replace", "end"];
const REASONS_IN_TOOLTIP = 4;
const AXIS_WIDTH = 62;

/** @param {string} tone */
const colour = (tone) => getComputedStyle(document.documentElement).getPropertyValue(`--${tone}`).trim();

/**
 * @param {string} id
 * @param {History} history
 * @param {Series[]} datasets
 * @param {(value: number) => string} format
 * @param {(index: number) => string[]} notes more lines for a step's tooltip
 */
function draw(id, history, datasets, format, notes = () => []) {
  const ticks = { color: colour("quiet"), font: { size: 11 } };
  /** @type {ChartOptions<"bar" | "line">} */
  const options = {
    animation: false,
    maintainAspectRatio: false,
    interaction: { mode: "index", intersect: false },
    scales: {
      x: { stacked: true, offset: true, grid: { display: false }, border: { color: colour("line") }, ticks: { ...ticks, maxTicksLimit: 7, maxRotation: 0, autoSkipPadding: 16 } },
      y: {
        stacked: true,
        beginAtZero: true,
        grace: "5%",
        grid: { color: colour("track") },
        border: { display: false },
        ticks: { ...ticks, maxTicksLimit: 5, precision: id === "machines" ? 0 : undefined, callback: (value) => format(Number(value)) },
        // So that the charts' times line up.
        afterFit: (axis) => void (axis.width = Math.max(axis.width, AXIS_WIDTH)),
      },
    },
    plugins: {
      legend: { position: "bottom", labels: { color: colour("quiet"), usePointStyle: true, boxHeight: 7, boxWidth: 7 } },
      tooltip: {
        filter: (item) => item.dataset.stack === undefined,
        footerFont: { weight: "normal" },
        callbacks: {
          label: (item) => ` ${item.dataset.label}: ${format(Number(item.raw))}`,
          footer: ([item]) => (item ? notes(item.dataIndex) : []),
        },
      },
    },
  };
  const data = { labels: history.points.map((point) => clock(point.at, history.step_seconds)), datasets };
  const canvas = /** @type {HTMLCanvasElement} */ (byId(id));
  const chart = Chart.getChart(canvas) ?? new Chart(canvas, { type: "bar", data, options });
  // A series that the reader has switched off stays off.
  datasets.forEach((series, index) => (series.hidden = chart.data.datasets[index]?.label === series.label && !chart.isDatasetVisible(index)));
  Object.assign(chart, { data, options }).update();
}

/**
 * @param {string} label
 * @param {string} tone
 * @param {number[]} data
 * @returns {Series}
 */
const bars = (label, tone, data) => ({ type: "bar", label, data, backgroundColor: colour(tone), barPercentage: 1, categoryPercentage: 0.8, pointStyle: "rectRounded" });

/**
 * @param {string} label
 * @param {string} tone
 * @param {(number | null)[]} data
 * @returns {Series}
 */
function area(label, tone, data) {
  const [borderColor, backgroundColor] = [colour(tone), `${colour(tone)}55`];
  return { type: "line", label, data, borderColor, backgroundColor, borderWidth: 1.5, pointRadius: 0, pointStyle: "rectRounded", fill: "stack" };
}

/** @param {Decision} decision */
const wrapped = ({ action, subject, reason }) => `${action} ${subject}: ${reason}`.match(/.{1,76}(\s|$)|.{76}/g)?.slice(0, 3) ?? [];

/** @param {History} history */
export function showHistory(history) {
  const { points, step_seconds: seconds } = history;
  const each = (/** @type {(point: Point) => number} */ value) => points.map(value);
  byId("spend-step").textContent = `each ${step(seconds)}`;
  const idle = each((point) => Math.max(0, point.billed_usd - point.used_usd));
  draw("spend", history, [bars("Used", "used", each((point) => point.used_usd)), bars("Idle", "idle", idle)], dollars);

  // A step that has only just begun says little of a rate.
  const rate = (/** @type {(point: Point) => number} */ amount) => points.map((point) => (point.seconds < seconds / 2 ? null : amount(point)));
  const input = area("Input", "used", rate((point) => point.input_tokens / point.seconds));
  draw("load", history, [input, area("Output", "teal", rate((point) => point.output_tokens / point.seconds))], count);

  /** @type {Decision[][]} */
  const decided = points.map(() => []);
  for (const decision of history.decisions.filter(({ action }) => SCALING.includes(action))) {
    decided[Math.floor((Date.parse(decision.at) - Date.parse(points[0].at)) / 1000 / seconds)]?.unshift(decision);
  }
  const totals = each((point) => Object.values(point.machines).reduce((sum, number) => sum + number, 0));
  /** @type {Series} */
  const markers = {
    ...area("Decision", "text", decided.map((list, index) => (list.length > 0 ? totals[index] : null))),
    stack: "markers",
    order: -1,
    fill: false,
    showLine: false,
    backgroundColor: colour("card"),
    pointStyle: "circle",
    pointRadius: 3,
  };
  const tiers = Object.entries(TIER_TONES).map(([tier, tone]) => bars(tier, tone, each((point) => point.machines[tier] ?? 0)));
  draw("machines", history, [...tiers, markers], count, (index) => decided[index].slice(0, REASONS_IN_TOOLTIP).flatMap(wrapped));
}
