"""Tools, structured output and batches through each client's own helpers, with nothing changed but the base URL."""

import asyncio
import json
from typing import Literal

import agents
import anthropic
import openai
import pydantic
import pytest
from conftest import wait_until
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

CAPITAL = "What is the capital of France?"
WEATHER = "What is the weather in Paris?"
GREEDY = {"model": "chat", "temperature": 0}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


def get_weather(city: Literal["Paris", "Rome"]) -> str:
    """Get the weather in a city."""
    return f"It is snowing in {city}."


def asked(question):
    return [{"role": "user", "content": question}]


def test_azures_client_asks_by_deployment(base_url, client):
    settings = {"azure_endpoint": base_url.removesuffix("/v1"), "api_key": client.api_key, "api_version": "2024-10-21"}
    azure, pinned = openai.AzureOpenAI(**settings), openai.AzureOpenAI(**settings, azure_deployment="chat")
    assert "Paris" in azure.chat.completions.create(**GREEDY, messages=asked(CAPITAL)).choices[0].message.content
    stream = pinned.completions.create(model="ignored", prompt="Hi", max_tokens=2, stream=True)
    assert {chunk.model for chunk in stream} == {"chat"}
    assert len(azure.embeddings.create(model="embed", input="Hi").data[0].embedding) == 384
    assert pinned.responses.retrieve(pinned.responses.create(**GREEDY, input=CAPITAL).id).status == "completed"
    assert "chat" in [model.id for model in pinned.models.list()]


def test_openai_chat_helpers(client):
    parsed = client.chat.completions.parse(**GREEDY, messages=asked(CAPITAL), response_format=Place)
    assert parsed.choices[0].message.parsed.city == "Paris"

    request = GREEDY | {"messages": asked(WEATHER), "tools": [openai.pydantic_function_tool(Place)]}
    with client.chat.completions.stream(**request, tool_choice="required") as stream:
        finished = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
        choice = stream.get_final_completion().choices[0]
    assert (choice.finish_reason, finished[0].parsed_arguments.city) == ("tool_calls", "Paris")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Snow."} for call in choice.message.tool_calls]
    request["messages"] += [choice.message, *results]
    assert client.chat.completions.create(**request, tool_choice="none", max_tokens=8).choices[0].message.content


def test_openai_responses_helpers(client):
    with client.responses.stream(**GREEDY, input=CAPITAL) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        first = stream.get_final_response()
    assert "".join(deltas) == first.output_text == client.responses.retrieve(first.id).output_text
    assert first.output_text == "The capital of France is Paris."

    second = client.responses.create(
        **GREEDY, input="And of Italy?", previous_response_id=first.id, max_output_tokens=12
    )
    assert "Rome" in second.output_text
    assert [item.role for item in client.responses.input_items.list(second.id, limit=2)] == [
        "user",
        "assistant",
        "user",
    ]
    assert client.responses.parse(**GREEDY, input=CAPITAL, text_format=Place).output_parsed.city == "Paris"
    assert client.responses.input_tokens.count(model="chat", input=CAPITAL).input_tokens == first.usage.input_tokens
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [
        ("/v1/chat/completions", GREEDY | {"messages": asked(CAPITAL)}),
        ("/v1/completions", GREEDY | {"prompt": "The capital of France is"}),
        ("/v1/responses", GREEDY | {"input": CAPITAL}),
        ("/v1/embeddings", {"model": "embed", "input": CAPITAL}),
    ],
)
def test_openai_batches(client, endpoint, body):
    bodies = {"good": body, "bad": {"model": "nope"}}
    lines = [json.dumps({"custom_id": id, "method": "POST", "url": endpoint, "body": bodies[id]}) for id in bodies]
    file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", metadata={"a": "b"}
    )
    wait_until(lambda: client.batches.retrieve(batch.id).status == "completed")
    batch = next(other for other in client.batches.list(limit=1) if other.id == batch.id)
    good, bad = (client.files.content(id).json() for id in [batch.output_file_id, batch.error_file_id])
    answer = good["response"]["body"]
    assert len(answer["data"][0]["embedding"]) == 384 if "data" in answer else "Paris" in json.dumps(answer)
    assert (bad["custom_id"], bad["response"]["status_code"], batch.metadata) == ("bad", 404, {"a": "b"})
    assert batch.usage.cost == answer["usage"]["cost"]
    assert client.files.delete(file.id).deleted


def test_anthropic(base_url, client):
    claude = anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key=client.api_key, max_retries=0)
    request = {"model": "chat", "max_tokens": 4096, "extra_body": {"temperature": 0}}
    with claude.messages.stream(**request, messages=asked(CAPITAL)) as stream:
        assert "".join(stream.text_stream) == "The capital of France is Paris."
        usage = stream.get_final_message().usage
    counted = claude.messages.count_tokens(model="chat", messages=asked(CAPITAL))
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert claude.messages.parse(**request, messages=asked(CAPITAL), output_format=Place).parsed_output.city == "Paris"

    request["tools"] = [{"name": "place", "input_schema": Place.model_json_schema()}]
    with claude.messages.stream(
        **request, messages=asked(WEATHER), tool_choice={"type": "tool", "name": "place"}
    ) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, Place(**message.content[0].input).city) == ("tool_use", "Paris")
    result = {"type": "tool_result", "tool_use_id": message.content[0].id, "content": "Snow."}
    turns = [*asked(WEATHER), {"role": "assistant", "content": message.content}, *asked([result])]
    assert (
        claude.messages.create(**request | {"max_tokens": 8}, messages=turns, tool_choice={"type": "none"})
        .content[0]
        .text
    )

    assert "chat" in [model.id for model in claude.models.list()]
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(**request, messages=asked(CAPITAL))


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(base_url, client, use_responses_api):
    model = ChatOpenAI(
        **GREEDY, base_url=base_url, api_key=client.api_key, max_tokens=100, use_responses_api=use_responses_api
    )
    assert "".join(chunk.text for chunk in model.stream(CAPITAL)) == "The capital of France is Paris."
    for method in ["json_schema", "function_calling"]:
        assert model.with_structured_output(Place, method=method).invoke(CAPITAL).city == "Paris"
    weather = tool(get_weather)
    asking = model.bind_tools([weather], tool_choice="any").invoke(WEATHER)
    results = [weather.invoke(call) for call in asking.tool_calls]
    assert "snow" in model.invoke([HumanMessage(WEATHER), asking, *results]).text.lower()


def test_langchain_embeddings_are_told_which_setting_to_change(base_url, client):
    settings = {"model": "embed", "base_url": base_url, "api_key": client.api_key}
    assert len(OpenAIEmbeddings(**settings, check_embedding_ctx_length=False).embed_query(CAPITAL)) == 384
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model="embed", input=[[3923, 374]])


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize("streamed", [False, True])
def test_agents_make_a_tool_round_trip(base_url, client, kind, streamed):
    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=base_url, api_key=client.api_key) as connection:
            agent = agents.Agent(
                name="forecaster",
                model=kind("chat", connection),
                tools=[agents.function_tool(get_weather)],
                # The SDK goes back to `auto` after the first call. This model is too small to choose one itself.
                model_settings=agents.ModelSettings(tool_choice="required", temperature=0, max_tokens=100),
            )
            if not streamed:
                return await agents.Runner.run(agent, WEATHER)
            result = agents.Runner.run_streamed(agent, WEATHER)
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    assert "It is snowing in Paris." in [
        item.output for item in result.new_items if item.type == "tool_call_output_item"
    ]
    assert result.new_items[-1].type == "message_output_item" and result.final_output
