"""Requests and replies against aloft's own /openapi.json."""

import json
import urllib.request

import jsonschema
import openapi_spec_validator
import pytest

MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SHORT = {"model": "chat", "temperature": 0, "max_tokens": 40}


@pytest.fixture(scope="module")
def document(base_url):
    with urllib.request.urlopen(base_url.removesuffix("/v1") + "/openapi.json") as reply:
        return json.load(reply)


def test_the_document_is_valid(document):
    openapi_spec_validator.validate(document)


def test_it_describes_what_is_sent_and_what_comes_back(document, client):
    function, file = {"name": "f", "parameters": SCHEMA}, client.files.create(file=b"", purpose="batch")
    calls = [
        (
            "/chat/completions",
            SHORT | {"messages": MESSAGES, "tools": [{"function": function}], "tool_choice": "required"},
        ),
        ("/completions", SHORT | {"prompt": "Hi", "logprobs": 1}),
        ("/responses", {"model": "chat", "input": MESSAGES, "max_output_tokens": 4}),
        ("/messages", SHORT | {"messages": MESSAGES, "tools": [{"name": "f", "input_schema": SCHEMA}]}),
        ("/messages/count_tokens", {"model": "chat", "messages": MESSAGES}),
        ("/embeddings", {"model": "embed", "input": "Hi"}),
        ("/embed", {"model": "embed", "texts": ["Hi"]}),
        ("/batches", {"input_file_id": file.id, "endpoint": "/v1/responses", "completion_window": "24h"}),
        ("/batches", None),
        ("/files", None),
        ("/models", None),
    ]

    def validate(value, holder):
        jsonschema.validate(
            value, holder["content"]["application/json"]["schema"] | {"components": document["components"]}
        )

    for path, body in calls:
        operation = document["paths"]["/v1" + path]["post" if body else "get"]
        if body:
            validate(body, operation["requestBody"])
        reply = client.post(path, body=body, cast_to=object) if body else client.get(path, cast_to=object)
        validate(reply, operation["responses"]["200"])
