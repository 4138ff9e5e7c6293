"""Replies against OpenAI's OpenAPI document (github.com/openai/openai-openapi), which ALOFT_OPENAPI names."""

import json
import os
from pathlib import Path

import jsonschema
import openai
import pytest

DOCUMENT = Path(os.environ.get("ALOFT_OPENAPI", ""))
pytestmark = pytest.mark.skipif(not DOCUMENT.is_file(), reason="ALOFT_OPENAPI does not name OpenAI's openapi.json")

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Say ☕ in Japanese"}], "max_tokens": 8}
COMPLETION = {"model": "chat", "prompt": ["東京 is", "Paris is"], "max_tokens": 4}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def with_nulls(schema):
    """Spells the document's `nullable: true` as JSON Schema does."""
    if isinstance(schema, list):
        return [with_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: with_nulls(value) for key, value in schema.items()}
    return {"anyOf": [inner, {"type": "null"}]} if schema.get("nullable") is True else inner


@pytest.fixture(scope="module")
def validate():
    components = json.loads(DOCUMENT.read_text())["components"]
    # OpenAI itself sends null in these two, though its document does not say so.
    choice = components["schemas"]["CreateCompletionResponse"]["properties"]["choices"]["items"]["properties"]
    choice["finish_reason"]["nullable"] = True
    choice["logprobs"]["anyOf"][0]["properties"]["token_logprobs"]["items"]["nullable"] = True
    components = with_nulls(components)

    def validate(body, name):
        jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components}).validate(
            json.loads(body)
        )

    return validate


@pytest.mark.parametrize(
    ("request_body", "schema"),
    [
        (CHAT, "CreateChatCompletionResponse"),
        (CHAT | {"n": 2, "logprobs": True, "top_logprobs": 3}, "CreateChatCompletionResponse"),
        (CHAT | STREAM, "CreateChatCompletionStreamResponse"),
        (CHAT | STREAM | {"n": 2, "logprobs": True}, "CreateChatCompletionStreamResponse"),
        (COMPLETION, "CreateCompletionResponse"),
        (COMPLETION | {"echo": True, "logprobs": 2}, "CreateCompletionResponse"),
        (COMPLETION | STREAM | {"echo": True, "logprobs": 2}, "CreateCompletionResponse"),
    ],
)
def test_completions(client, validate, request_body, schema):
    endpoint = client.chat.completions if "messages" in request_body else client.completions
    with endpoint.with_streaming_response.create(**request_body) as response:
        bodies = [line.removeprefix("data: ") for line in response.iter_lines() if line and line[0] != ":"]
    if "stream" in request_body:
        assert bodies.pop() == "[DONE]"
    assert bodies
    for body in bodies:
        validate(body, schema)


def test_models_and_errors(client, validate):
    validate(client.models.with_raw_response.list().text, "ListModelsResponse")
    validate(client.models.with_raw_response.retrieve("chat").text, "Model")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**CHAT, n=0)
    validate(refusal.value.response.text, "ErrorResponse")
