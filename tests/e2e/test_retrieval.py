import hashlib
import json
import os
import shutil
from pathlib import Path

import cohere
import openai
import pytest
from conftest import FIXTURES, ROOT, output, serving
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import AzureOpenAIEmbeddings, OpenAIEmbeddings
from openai.types import CreateEmbeddingResponse

REFERENCE = json.loads((FIXTURES / "minilm.json").read_text())
REGISTRY = """
[models.embed]
source = "sentence-transformers/all-MiniLM-L6-v2"

[models.rag]
source = "sentence-transformers/all-MiniLM-L6-v2"
aliases = ["text-embedding-ada-002"]
truncate = true

[models.rank]
source = "cross-encoder/ms-marco-MiniLM-L6-v2"
"""
# Each is about 600 tokens long, which is more than either model's context.
DOCUMENTS = [
    f"{sentence} " * 70
    for sentence in ("Bees make honey from the nectar of flowers.", "A volcano erupts when hot magma rises. 火山")
]
QUESTION = "Why does lava come out of a mountain?"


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


@pytest.fixture
def cl100k(tmp_path, monkeypatch):
    """tiktoken would download its vocabulary. This gives it the copy that aloft is built with, whose hash it checks."""
    command = "cargo metadata --frozen --format-version 1 --filter-platform host-tuple"
    packages = json.loads(output(*command.split(), cwd=ROOT))["packages"]
    [manifest] = [Path(package["manifest_path"]) for package in packages if package["name"] == "tiktoken-rs"]
    key = hashlib.sha1(b"https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken").hexdigest()
    shutil.copy(manifest.with_name("assets") / "cl100k_base.tiktoken", tmp_path / key)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))


def root_of(client):
    return str(client.base_url).removesuffix("/v1/")


def test_langchain_indexes_long_documents_with_its_defaults(client, cl100k):
    as_text = client.embeddings.create(model="rag", input=DOCUMENTS[1]).data[0].embedding
    azure = {"azure_endpoint": root_of(client), "azure_deployment": "rag", "api_version": "2024-10-21"}
    for embeddings in (
        OpenAIEmbeddings(base_url=str(client.base_url), api_key="unused"),
        AzureOpenAIEmbeddings(**azure, api_key="unused"),
    ):
        store = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings)
        assert store.similarity_search(QUESTION, k=1)[0].page_content == DOCUMENTS[1]
        assert embeddings.embed_query(DOCUMENTS[1]) == pytest.approx(as_text, abs=1e-6)


def test_a_long_input_is_refused_with_the_setting_that_would_cut_it(client):
    for model, options in [("embed", {}), ("rag", {"truncate": False})]:
        with pytest.raises(openai.BadRequestError, match="`truncate = true` on the model"):
            client.embeddings.create(model=model, input=DOCUMENTS, extra_body=options)


def test_coheres_sdk_embeds_and_reranks_long_documents(client):
    first, second = (kind(base_url=root_of(client), api_key="unused") for kind in (cohere.Client, cohere.ClientV2))
    expected = [pytest.approx(item.embedding) for item in client.embeddings.create(model="rag", input=DOCUMENTS).data]
    request = {"model": "embed", "texts": DOCUMENTS, "input_type": "search_document"}
    assert first.embed(**request).embeddings == expected
    for sdk in (first, second):
        reply = sdk.embed(**request, embedding_types=["float", "ubinary"])
        assert reply.embeddings.float_ == expected and len(reply.embeddings.ubinary[0]) == 384 / 8
        assert reply.meta.billed_units.input_tokens == 2 * 256
    with pytest.raises(cohere.BadRequestError, match="maximum context length"):
        second.embed(**request, truncate="NONE")

    [best] = second.rerank(model="rank", query=QUESTION, documents=DOCUMENTS, top_n=1).results
    short = [{"text": document[:100]} for document in DOCUMENTS]
    ranking = first.rerank(model="rank", query=QUESTION, documents=short, return_documents=True)
    assert best.index == 1 and ranking.results[0].document.text == short[1]["text"]
    assert ranking.meta.tokens.input_tokens > 0


def test_the_ai_sdks_cohere_provider(client):
    environment = os.environ | {"ALOFT_URL": root_of(client)}
    output("node", "--test", "ai-sdk-cohere.test.js", cwd=Path(__file__).parent, env=environment)
