import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."
FRESH = {"Cache-Control": "no-store"}


def test_chat_has_an_answer_and_a_cost(client):
    raw = client.chat.completions.with_raw_response.create(
        model="gpt-4o-mini", messages=QUESTION, temperature=0, extra_headers=FRESH
    )
    reply = ChatCompletion.model_validate_json(raw.text, strict=True)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (ANSWER, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (37, 8)
    assert reply.usage.cost > 0
    assert raw.headers["x-request-id"] in reply.id

    history = [*QUESTION, reply.choices[0].message, {"role": "user", "content": "And of Italy?"}]
    follow_up = client.chat.completions.create(model="chat", messages=history, temperature=0, max_tokens=12)
    assert "Rome" in follow_up.choices[0].message.content
    assert follow_up.usage.prompt_tokens_details.cached_tokens >= 32


def test_the_stream_helper_folds_to_the_unstreamed_answer(client):
    request = {"model": "chat", "messages": QUESTION, "n": 2, "seed": 3, "stop": ".", "logprobs": True}
    whole = client.chat.completions.create(**request, top_logprobs=2, extra_headers=FRESH)
    with client.chat.completions.stream(**request, top_logprobs=2, stream_options={"include_usage": True}) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate_json(event.chunk.to_json(), strict=True)
        folded = stream.get_final_completion()
    for streamed, unstreamed in zip(folded.choices, whole.choices, strict=True):
        assert streamed.message.content == unstreamed.message.content
        assert streamed.logprobs.to_dict() == unstreamed.logprobs.to_dict()
    assert folded.usage.completion_tokens == whole.usage.completion_tokens


def test_a_seeded_answer_is_the_same_alone_and_in_a_crowd(client):
    def ask(seed):
        reply = client.completions.create(
            model="chat",
            prompt="Once upon a time" + " long ago" * seed,
            seed=seed,
            logprobs=2,
            extra_body={"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1, "ignore_eos": True},
            extra_headers=FRESH,
        )
        return reply.choices[0].to_dict()

    alone = [ask(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == alone


def test_echo_scores_a_prompt_as_evaluation_harnesses_do(client):
    prompts = ["The capital of France is Paris", "The capital of France is Berlin"]
    reply = client.completions.create(model="chat", prompt=prompts, echo=True, logprobs=1, max_tokens=0)
    right, wrong = (choice.logprobs for choice in reply.choices)
    assert ["".join(right.tokens), "".join(wrong.tokens)] == prompts
    assert right.token_logprobs[0] is None
    assert right.token_logprobs[-1] > wrong.token_logprobs[-1]


def test_errors_become_the_sdks_own_exceptions(client):
    assert [model.id for model in client.models.list()] == ["chat", "gpt-4o-mini", "embed"]
    with pytest.raises(openai.NotFoundError, match="this server has: chat"):
        client.chat.completions.create(model="nope", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="chat", prompt="word " * 3000, stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")


def test_keys_limits_and_budgets_become_the_sdks_own_exceptions(client, client_of):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    limited = client_of("limited").chat.completions.with_raw_response
    assert (
        limited.create(model="chat", messages=QUESTION, max_tokens=1).headers["x-ratelimit-remaining-requests"] == "0"
    )
    with pytest.raises(openai.RateLimitError, match="1 requests a minute"):
        limited.create(model="chat", messages=QUESTION)
    with pytest.raises(openai.RateLimitError) as refusal:
        client_of("broke").with_options(max_retries=5).chat.completions.create(model="chat", messages=QUESTION)
    assert refusal.value.code == "insufficient_quota"
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"


def test_the_node_sdk(base_url, client):
    environment = os.environ | {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": client.api_key}
    subprocess.run(["node", "--test", "sdk.test.js"], cwd=Path(__file__).parent, env=environment, check=True)
