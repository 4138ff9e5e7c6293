// A small chat, with the cost of each reply.

import { call, read } from "./api.js";
import { byId, element } from "./dom.js";
import { dollars, plural } from "./format.js";

/** @import { Status, Workload } from "./api.js" */
/** @typedef {{ prompt_tokens: number, completion_tokens: number, cost?: number }} Usage */

const MAX_TOKENS = 512;
/** A stopped reply is in the ledger once its worker has let it go. */
const RECEIPT_TRIES = 10;
const RECEIPT_PAUSE_MS = 500;

const dialog = /** @type {HTMLDialogElement} */ (byId("playground"));
const form = /** @type {HTMLFormElement} */ (byId("ask"));
const question = /** @type {HTMLTextAreaElement} */ (byId("question"));
const [model, workload] = ["chat-model", "chat-workload"].map((id) => /** @type {HTMLSelectElement} */ (byId(id)));

/** @type {{ role: string, content: string }[]} */
let messages = [];
let spent = 0;
/** @type {AbortController | null} */
let underWay = null;

/**
 * If the chosen name has gone, nothing is chosen in its place.
 * @param {HTMLSelectElement} select
 * @param {string[]} names
 */
function offer(select, names) {
  if (names.join("\n") !== [...select.options].map((option) => option.value).join("\n")) {
    const [chosen, isFirst] = [select.value, select.options.length === 0];
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === "default")));
    if (!isFirst) select.value = chosen;
  }
}

/** @param {Status} status */
export function offerModels({ models, adapters, upstreams, splits }) {
  const writers = models.filter(({ task }) => task === "generate");
  const adapted = adapters.filter(({ base }) => writers.some(({ name }) => name === base));
  offer(model, [...writers, ...adapted, ...upstreams, ...splits].map(({ name }) => name));
}

/** @param {Workload[]} workloads */
export const offerWorkloads = (workloads) => offer(workload, workloads.map(({ name }) => name));

/** @param {Response} response */
async function* chunks({ body }) {
  const reader = /** @type {ReadableStream} */ (body).pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop() ?? "";
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}

/**
 * @param {Usage} usage
 * @param {number} seconds
 */
function receipt({ prompt_tokens, completion_tokens, cost }, seconds) {
  const price = cost === undefined ? "no price is set" : dollars(cost);
  return element("p.receipt.quiet", element("b", price), ` · ${plural(prompt_tokens, "token")} in, ${completion_tokens} out · ${seconds.toFixed(1)} s`);
}

/** @param {number} usd */
function addToTotal(usd) {
  spent += usd;
  byId("chat-total").textContent = spent > 0 ? `${dollars(spent)} so far` : "";
}

/**
 * A reply that ended early has no usage of its own, and is billed all the same.
 * @param {string} id
 * @param {HTMLElement} reply
 */
async function addLateReceipt(id, reply) {
  for (let tries = 0; tries < RECEIPT_TRIES; tries++) {
    await new Promise((resolve) => setTimeout(resolve, RECEIPT_PAUSE_MS));
    const request = await read(`requests/${id}`, AbortSignal.timeout(RECEIPT_PAUSE_MS * RECEIPT_TRIES)).catch(() => null);
    if (request && reply.isConnected) {
      reply.append(receipt({ prompt_tokens: request.input_tokens, completion_tokens: request.output_tokens, cost: request.used_usd }, request.total_ms / 1000));
      return addToTotal(request.used_usd);
    }
  }
}

/**
 * @param {string} content
 * @param {AbortSignal} signal
 */
async function converse(content, signal) {
  const [text, started, asked] = [element("p"), performance.now(), [...messages, { role: "user", content }]];
  const reply = element("li.assistant", text);
  byId("chat").append(element("li.user", content), reply);
  reply.scrollIntoView({ block: "end" });
  const request = { model: model.value, messages: asked, max_tokens: MAX_TOKENS, stream: true, stream_options: { include_usage: true } };
  const id = `playground-${Date.now()}-${Math.random().toString(36).slice(2)}`;
  const options = { method: "POST", headers: { "x-aloft-tags": "source=playground", "x-request-id": id }, body: JSON.stringify(request), signal };
  try {
    for await (const chunk of chunks(await call(`playground?workload=${encodeURIComponent(workload.value)}`, options))) {
      if (chunk.error) throw new Error(chunk.error.message);
      text.append(chunk.choices[0]?.delta?.content ?? "");
      if (chunk.usage) {
        reply.append(receipt(chunk.usage, (performance.now() - started) / 1000));
        addToTotal(chunk.usage.cost ?? 0);
        messages = [...asked, { role: "assistant", content: text.textContent ?? "" }];
      }
      reply.scrollIntoView({ block: "end" });
    }
  } catch (error) {
    reply.append(element("p.bad", signal.aborted ? "Stopped." : /** @type {Error} */ (error).message || "The admin key was refused."));
    reply.scrollIntoView({ block: "end" });
    if ((signal.aborted || text.textContent) && !reply.querySelector(".receipt")) addLateReceipt(id, reply);
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (underWay) return underWay.abort();
  // The one that was chosen may have been renamed.
  if (!model.reportValidity() || !workload.reportValidity()) return;
  const content = question.value;
  [underWay, question.value, question.required, byId("send").textContent] = [new AbortController(), "", false, "Stop"];
  await converse(content, underWay.signal);
  [underWay, question.required, byId("send").textContent] = [null, true, "Send"];
});
// The second click of a double click would land on Stop.
byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
question.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    if (!underWay) form.requestSubmit();
  }
});
byId("clear-chat").addEventListener("click", () => {
  underWay?.abort();
  [messages, spent, byId("chat-total").textContent] = [[], 0, ""];
  byId("chat").replaceChildren();
});
byId("open-playground").addEventListener("click", () => {
  dialog.showModal();
  question.focus();
});
byId("close-playground").addEventListener("click", () => dialog.close());
