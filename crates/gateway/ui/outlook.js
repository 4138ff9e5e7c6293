// What is to come and what to do about it, and who changed what.

import { bar, chip, element, fill, name, prose } from "./dom.js";
import { clock, dollars } from "./format.js";

/** @import { Advice, AdviceItem, Change, Forecast } from "./api.js" */

const MAX_WORKLOADS = 50;

/** @param {Forecast} forecast */
export function showForecast({ billed_usd, forecast_usd, workloads }) {
  const meter = (/** @type {string} */ label, /** @type {number} */ spent, /** @type {number} */ total) =>
    element(
      ".meter",
      element(".pair", name(label), element("b", dollars(total))),
      bar({ name: "so far", share: spent / forecast_usd, tone: "used" }, { name: "to come", share: (total - spent) / forecast_usd, tone: "soft" }),
      element("p.quiet", `${dollars(spent)} so far`),
    );
  const dearest = workloads.toSorted((a, b) => b.forecast_allocated_usd - a.forecast_allocated_usd).slice(0, MAX_WORKLOADS);
  const meters = [meter("In all", billed_usd, forecast_usd), ...dearest.map((own) => meter(own.workload, own.allocated_usd, own.forecast_allocated_usd))];
  fill("forecast", forecast_usd > 0 ? meters : [], "Nothing has been billed to forecast from.");
}

/** @type {string | null} */
let shownAdvice = null;

/** @param {Advice} advice */
export function showAdvice({ advice, notes }) {
  // Drawing it again would close an edit that the reader has opened.
  if (shownAdvice === (shownAdvice = JSON.stringify([advice, notes]))) return;
  const item = (/** @type {AdviceItem} */ { summary, monthly_saving_usd, evidence, edit, verify }) =>
    element(
      "li",
      element(".pair", element("span", ...prose(summary)), element("b", `${dollars(monthly_saving_usd)} a month`)),
      element("p.quiet", ...prose(evidence)),
      verify ? element("p.quiet", "First check the answers: ", element("code", verify)) : "",
      element("details", element("summary.quiet", "The edit"), element("pre", edit)),
    );
  const remarks = notes.map((note) => element("li.quiet", ...prose(note)));
  fill("advice", [...advice.map(item), ...remarks], "No change was found that saves much and keeps the SLO.");
}

/** @param {Change[]} events */
export function showEvents(events) {
  const item = (/** @type {Change} */ { at, actor, action, subject, detail }) =>
    element("li", element(".pair", chip(action, "quiet"), name(subject), element("time.quiet", clock(at, 0))), element("p.quiet", `${actor}: ${detail}`));
  fill("events", events.map(item), "Nothing has been changed.");
}
