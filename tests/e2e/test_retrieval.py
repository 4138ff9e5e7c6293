import json

import openai
import pytest
from conftest import FIXTURES, serving
from openai.types import CreateEmbeddingResponse

REFERENCE = json.loads((FIXTURES / "minilm.json").read_text())
REGISTRY = """
[models.embed]
source = "sentence-transformers/all-MiniLM-L6-v2"

[models.rank]
source = "cross-encoder/ms-marco-MiniLM-L6-v2"
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    (folder / "models.toml").write_text(REGISTRY)
    with serving(folder) as base_url:
        yield openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0)


def test_the_sdk_gets_the_references_embeddings_in_either_encoding(client):
    packed = client.embeddings.create(model="embed", input=REFERENCE["texts"])
    for item, expected in zip(packed.data, REFERENCE["embeddings"], strict=True):
        assert sum(a * b for a, b in zip(item.embedding, expected, strict=True)) > 0.999

    raw = client.embeddings.with_raw_response.create(
        model="embed", input=REFERENCE["texts"][1], encoding_format="float"
    )
    plain = CreateEmbeddingResponse.model_validate_json(raw.text, strict=True)
    assert plain.data[0].embedding == pytest.approx(packed.data[1].embedding)
    assert raw.headers["x-aloft-cache"] == "hit"


def test_rerank_orders_as_the_reference_does(client):
    body = {"model": "rank", "query": REFERENCE["query"], "documents": REFERENCE["texts"], "raw_scores": True}
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    assert [result["relevance_score"] for result in results] == pytest.approx(
        sorted(REFERENCE["scores"])[::-1], abs=0.1
    )
    assert REFERENCE["scores"][results[0]["index"]] == max(REFERENCE["scores"])
