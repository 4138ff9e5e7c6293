"""Replies against OpenAI's OpenAPI document (github.com/openai/openai-openapi), which ALOFT_OPENAPI names."""

import json

import jsonschema
import openai
import pytest
from conftest import wait_until
from needs import OPENAI_SCHEMA

pytestmark = pytest.mark.needs("openai-schema")

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Say ☕ in Japanese"}], "max_tokens": 8}
COMPLETION = {"model": "chat", "prompt": ["東京 is", "Paris is"], "max_tokens": 4}
FUNCTION = {
    "name": "f",
    "parameters": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]},
}
CALL = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": "required",
    "temperature": 0,
    "max_tokens": 60,
}
RESPONSE = {"model": "chat", "input": "Say hello", "temperature": 0, "max_output_tokens": 60}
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
    components = json.loads(OPENAI_SCHEMA.read_text())["components"]
    # OpenAI itself sends null in these, though its document does not say so.
    choice = components["schemas"]["CreateCompletionResponse"]["properties"]["choices"]["items"]["properties"]
    choice["finish_reason"]["nullable"] = True
    choice["logprobs"]["anyOf"][0]["properties"]["token_logprobs"]["items"]["nullable"] = True
    for field in components["schemas"]["Batch"]["properties"].values():
        field["nullable"] = True
    components["schemas"]["Response"]["allOf"][-1]["properties"]["usage"]["nullable"] = True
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
        (CHAT | CALL, "CreateChatCompletionResponse"),
        (CHAT | CALL | STREAM, "CreateChatCompletionStreamResponse"),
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


@pytest.mark.parametrize(
    "changes",
    [
        {"max_output_tokens": 2, "top_logprobs": 2},
        {"tools": [{"type": "function"} | FUNCTION], "tool_choice": {"type": "function", "name": "f"}},
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": FUNCTION["parameters"]}}},
    ],
)
def test_responses(client, validate, changes):
    with client.responses.with_streaming_response.create(**RESPONSE | changes, stream=True) as stream:
        events = [line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: ")]
    for event in events:
        validate(event, "ResponseStreamEvent")
    id = json.loads(events[-1])["response"]["id"]
    validate(client.responses.with_raw_response.retrieve(id).text, "Response")
    validate(client.responses.input_items.with_raw_response.list(id).text, "ResponseItemList")


def test_files_and_batches(client, validate):
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT})
    for content in [line, "{"]:
        file = client.files.create(file=content.encode(), purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
        wait_until(lambda id=batch.id: client.batches.retrieve(id).status in ["completed", "failed"])
    validate(client.batches.with_raw_response.list().text, "ListBatchesResponse")
    validate(client.files.with_raw_response.list().text, "ListFilesResponse")
    validate(client.files.with_raw_response.delete(file.id).text, "DeleteFileResponse")


def test_models_and_errors(client, validate):
    validate(client.models.with_raw_response.list().text, "ListModelsResponse")
    validate(client.models.with_raw_response.retrieve("chat").text, "Model")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**CHAT, n=0)
    validate(refusal.value.response.text, "ErrorResponse")
