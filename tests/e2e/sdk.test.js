// Run by test_sdks.py, which starts the server and sets OPENAI_BASE_URL.
import assert from "node:assert/strict";
import { test } from "node:test";

import OpenAI, { toFile } from "openai";
import { zodFunction, zodResponseFormat, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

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

const Place = z.object({ city: z.enum(["Paris", "Rome"]), is_capital: z.boolean() });

test("the parse helpers get what their schemas say", async () => {
  const chat = await client.chat.completions.parse({ ...question, response_format: zodResponseFormat(Place, "place") });
  const { messages: input, ...rest } = question;
  const response = await client.responses.parse({ ...rest, input, text: { format: zodTextFormat(Place, "place") } });
  assert.deepEqual([chat.choices[0].message.parsed.city, response.output_parsed.city], ["Paris", "Paris"]);
});

test("the stream helpers put tool calls together", async () => {
  const tool = zodFunction({ name: "place", parameters: Place });
  const chat = client.chat.completions.stream({ ...question, tools: [tool], tool_choice: "required" });
  const { message } = (await chat.finalChatCompletion()).choices[0];
  assert.equal(message.tool_calls[0].function.parsed_arguments.city, "Paris");

  const { messages: input, ...rest } = question;
  const tools = [{ type: "function", ...tool.function }];
  const stream = client.responses.stream({ ...rest, input, tools, tool_choice: "required" });
  const [call] = (await stream.finalResponse()).output;
  assert.equal(call.arguments, message.tool_calls[0].function.arguments);
});

test("a batch is uploaded, run and read", async () => {
  const line = { custom_id: "a", method: "POST", url: "/v1/chat/completions", body: question };
  const upload = await toFile(Buffer.from(JSON.stringify(line)), "in.jsonl");
  const expires_after = { anchor: "created_at", seconds: 3600 };
  const file = await client.files.create({ file: upload, purpose: "batch", expires_after });
  assert.equal(file.expires_at - file.created_at, 3600);
  let batch = await client.batches.create({ input_file_id: file.id, endpoint: line.url, completion_window: "2m" });
  while (["validating", "in_progress", "finalizing"].includes(batch.status)) {
    await new Promise((resolve) => setTimeout(resolve, 100));
    batch = await client.batches.retrieve(batch.id);
  }
  const result = await (await client.files.content(batch.output_file_id)).json();
  assert.equal(result.response.body.choices[0].message.content, "The capital of France is Paris.");
});

test("errors become the SDK's own", async () => {
  await assert.rejects(client.chat.completions.create({ ...question, model: "nope" }), OpenAI.NotFoundError);
  await assert.rejects(client.chat.completions.create({ ...question, n: 0 }), { status: 400, param: "n" });
});
