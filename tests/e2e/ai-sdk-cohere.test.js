// Run by test_retrieval.py, which serves an embedding model and a reranker.
import assert from "node:assert/strict";
import { test } from "node:test";

const documents = ["Bees make honey from nectar. ".repeat(100), "A volcano erupts when magma rises. ".repeat(100)];
const query = "Why does lava come out of a mountain?";

for (const [version, suffix] of [[6, "-v6"], [7, ""]]) {
  const ai = await import(`ai${suffix}`);
  const { createCohere } = await import(`@ai-sdk/cohere${suffix}`);
  const cohere = createCohere({ baseURL: `${process.env.ALOFT_URL}/v2`, apiKey: "unused" });

  test(`${version}: embeddings`, async () => {
    const { embeddings, usage } = await ai.embedMany({ model: cohere.embedding("embed"), values: [query, ...documents] });
    const [bees, volcano] = embeddings.slice(1).map((vector) => ai.cosineSimilarity(embeddings[0], vector));
    assert.ok(volcano > bees && usage.tokens > 2 * 256);
  });

  test(`${version}: reranking`, async () => {
    const { rerankedDocuments } = await ai.rerank({ model: cohere.reranking("rank"), query, documents, topN: 1 });
    assert.deepEqual(rerankedDocuments, [documents[1]]);
  });

  test(`${version}: a refusal keeps its words`, async () => {
    await assert.rejects(ai.embed({ model: cohere.embedding("absent"), value: query }), { message: /`absent`/ });
  });
}
