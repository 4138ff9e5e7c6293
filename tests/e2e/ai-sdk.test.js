// Run by test_agents.py, whose scripted model thinks, calls `weather` if it is offered, and then repeats the result.
import assert from "node:assert/strict";
import { test } from "node:test";

import { z } from "zod";

const settings = { baseURL: `${process.env.ALOFT_URL}/v1`, apiKey: process.env.ALOFT_KEY };

for (const [version, suffix] of [[6, "-v6"], [7, ""]]) {
  const ai = await import(`ai${suffix}`);
  const openai = (await import(`@ai-sdk/openai${suffix}`)).createOpenAI(settings);
  const anthropic = (await import(`@ai-sdk/anthropic${suffix}`)).createAnthropic(settings);
  const { createOpenAICompatible } = await import(`@ai-sdk/openai-compatible${suffix}`);
  const compatible = createOpenAICompatible({ ...settings, name: "aloft", includeUsage: true, supportsStructuredOutputs: true });
  const summarized = { forceReasoning: true, reasoningSummary: "auto" };
  const providers = {
    // This provider reads no reasoning from a chat completion.
    "OpenAI's chat": { model: openai.chat("coder"), reasoning: [] },
    "OpenAI's Responses": { model: openai.responses("coder"), options: { openai: summarized } },
    "OpenAI's Responses, unstored": { model: openai.responses("coder"), options: { openai: { ...summarized, store: false } } },
    "OpenAI-compatible": { model: compatible("coder") },
    Anthropic: {
      model: anthropic("coder"),
      options: { anthropic: { thinking: { type: "enabled", budgetTokens: 1024 }, structuredOutputMode: "outputFormat" } },
    },
  };
  const weather = ai.tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `Snow in ${city}.` });

  for (const [name, { model, options, reasoning = ["Let me see."] }] of Object.entries(providers)) {
    for (const generate of [ai.generateText, ai.streamText]) {
      const ask = async (request) => {
        const errors = [];
        const common = { model, providerOptions: options, maxOutputTokens: 200, maxRetries: 0, prompt: "Is it cold?" };
        const result = await generate({ ...common, onError: ({ error }) => errors.push(error), ...request });
        await result.consumeStream?.();
        if (errors.length > 0) throw errors[0];
        return result;
      };

      test(`${version}, ${name}, ${generate.name}: a tool loop with reasoning`, async () => {
        const steps = await (await ask({ tools: { weather }, stopWhen: ai.stepCountIs(2) })).steps;
        assert.deepEqual(steps.map((step) => [step.finishReason, step.text]), [["tool-calls", "Checking."], ["stop", "Snow in Oslo."]]);
        for (const step of steps) {
          assert.deepEqual(step.reasoning.map((part) => part.text), reasoning);
          // It warns of any reasoning that it could not send back.
          assert.deepEqual(step.warnings, []);
          assert.ok(step.usage.outputTokens > 0);
        }
        const [first, second] = steps.map((step) => step.usage);
        assert.ok(second.inputTokenDetails.cacheReadTokens > first.inputTokens - 16 && second.inputTokens > first.inputTokens);
      });

      test(`${version}, ${name}, ${generate.name}: structured output`, async () => {
        const result = await ask({ output: ai.Output.object({ schema: z.object({ cold: z.boolean() }) }) });
        assert.deepEqual(await result.output, { cold: true });
      });

      test(`${version}, ${name}, ${generate.name}: a refusal keeps its words`, async () => {
        await assert.rejects(ask({ prompt: "word ".repeat(17_000) }), { statusCode: 400, message: /^prompt is too long/ });
      });
    }
  }
}
