// Run by test_sdks.py, which starts the server and sets OPENAI_BASE_URL.
import assert from "node:assert/strict";
import { test } from "node:test";

import OpenAI from "openai";

const client = new OpenAI({ maxRetries: 0, defaultHeaders: { "Cache-Control": "no-store" } });
const question = {
  model: "chat",
  messages: [{ role: "user", content: "What is the capital of France?" }],
  temperature: 0,
};

test("chat has an answer and a cost", async () => {
  const reply = await client.chat.completions.create(question);
  assert.equal(reply.choices[0].message.content, "The capital of France is Paris.");
  assert.ok(reply.usage.cost > 0);
});

test("the stream helper folds to the unstreamed answer", async () => {
  const request = { ...question, temperature: 1, seed: 4, n: 2, max_tokens: 12, logprobs: true };
  const stream = client.chat.completions.stream({ ...request, stream_options: { include_usage: true } });
  const [folded, whole] = await Promise.all([stream.finalChatCompletion(), client.chat.completions.create(request)]);
  const essence = (reply) => reply.choices.map((choice) => [choice.message.content, choice.logprobs.content]);
  assert.deepEqual(essence(folded), essence(whole));
  assert.equal(folded.usage.completion_tokens, whole.usage.completion_tokens);
});

test("a stream can be abandoned, and the next one is whole", async () => {
  const request = { model: "chat", prompt: "1, 2, 3,", temperature: 0, stream: true };
  const abandoned = await client.completions.create({ ...request, max_tokens: 900, ignore_eos: true });
  abandoned.controller.abort();
  let text = "";
  for await (const chunk of await client.completions.create({ ...request, stop: "6" })) {
    text += chunk.choices[0].text;
  }
  assert.equal(text, " 4, 5, ");
});

test("errors become the SDK's own", async () => {
  await assert.rejects(client.chat.completions.create({ ...question, model: "nope" }), OpenAI.NotFoundError);
  await assert.rejects(client.chat.completions.create({ ...question, n: 0 }), { status: 400, param: "n" });
});
