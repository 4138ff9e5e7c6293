"""Coding agents and the AI SDK, against a scripted model behind the real template, tokenizer and prefix cache."""

import json
import os
import re
import sys
import urllib.request
from pathlib import Path

import anthropic
import pytest
from agent_task import DONE
from conftest import output
from scripted import CONTEXT, call, prepare, scripted

HERE = Path(__file__).parent
PACKAGES = ["@openai/codex@0.177.3", "opencode-ai@1.19.5"]
# The process namespace ends whatever an agent leaves running.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture(scope="module")
def programs():
    """They are large, so only the tests that run them install them."""
    folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "aloft/coding-agents"
    output("npm", "install", "--silent", "--no-audit", "--prefix", folder, *PACKAGES)
    return folder / "node_modules/.bin"


@pytest.mark.parametrize(("agent", "context"), [("codex", CONTEXT), ("opencode", CONTEXT), ("opencode", 10 * CONTEXT)])
def test_an_agent_reads_edits_runs_and_compacts(programs, tmp_path, agent, context):
    """An agent that is told of too large a context learns of the overflow from the gateway's refusal."""
    prepare(tmp_path)
    task = [sys.executable, HERE / "agent_task.py", programs / agent, tmp_path, str(context)]
    assert DONE in output(*ISOLATED, *task, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert (tmp_path / "project/greet.py").read_text() == "print('Hello', 6 * 7)\n"
    prompts = json.loads((tmp_path / "prompts.json").read_text())
    assert "print('Helo', 6 * 7)" in prompts[1] and "Hello 42" in prompts[3]

    log = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    requests = [line for line in log if line["message"] == "request"]
    refusals = [request["outcome"] for request in requests if request["outcome"] != "ok"]
    assert refusals == ["context_length_exceeded"] * (context > CONTEXT)
    _first, *turns, summary, resumed = [request for request in requests if request["outcome"] == "ok"]
    shares = [round(turn["cached_tokens"] / turn["prompt_tokens"], 3) for turn in [*turns, resumed, summary]]
    print(f"from the prefix cache: {shares}")
    # The request for a summary offers no tools, so its prompt is another from the start.
    assert min(shares[:-1]) >= 0.9 and resumed["prompt_tokens"] < turns[-1]["prompt_tokens"]


def forecaster(prompt):
    thought = "" if prompt.rstrip().endswith("</think>") else "<think>Let me see.</think>"
    if "follows this schema" in prompt:
        return thought + '{"cold":true}'
    if result := re.search(r"Snow in \w+\.", prompt):
        return thought + result[0]
    return f"{thought}Checking.\n{call('weather', city='Oslo')}"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    prepare(folder)
    with scripted(folder, forecaster) as gateway:
        yield gateway


def test_the_ai_sdk(gateway):
    environment = os.environ | {"ALOFT_URL": gateway.url, "ALOFT_KEY": gateway.key}
    output("node", "--test", "ai-sdk.test.js", cwd=HERE, env=environment)


def test_the_requests_that_claude_code_documents(gateway):
    """They follow code.claude.com/docs/en/llm-gateway-protocol. Claude Code itself is not run."""
    headers = {"x-claude-code-session-id": "a-session", "x-claude-code-agent-id": "a-subagent"}
    claude = anthropic.Anthropic(base_url=gateway.url, auth_token=gateway.key, default_headers=headers, max_retries=0)
    discovery = urllib.request.Request(f"{gateway.url}/v1/models?limit=1000", headers={"x-api-key": gateway.key})
    with urllib.request.urlopen(discovery) as listing:
        assert "claude-coder" in [model["id"] for model in json.load(listing)["data"]]

    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral", "ttl": "1h"}}

    def request(messages):
        attribution = f"x-anthropic-billing-header: cc_version=2.1.150; cc_entrypoint=cli; cch={len(messages):05x};"
        city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
        return {
            "model": "claude-coder",
            "betas": ["interleaved-thinking-2025-05-14", "context-management-2025-06-27", "not-yet-invented"],
            "system": [{"type": "text", "text": attribution}, text("You help with code. " * 400)],
            "messages": messages,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high", "task_budget": {"type": "tokens", "total": 64_000}},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "tools": [
                {"name": "weather", "input_schema": city, "strict": True, "eager_input_streaming": True},
                {"name": "mcp__docs__find", "input_schema": {"type": "object"}, "defer_loading": True},
                {"type": "web_search_20250305", "name": "web_search"},
            ],
        }

    def ask(messages):
        with claude.beta.messages.stream(**request(messages), max_tokens=32_000, metadata={"user_id": "u"}) as stream:
            return stream.get_final_message()

    messages = [{"role": "user", "content": [text("Is it cold?")]}]
    first = ask(messages)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use"] and first.content[0].signature
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": [text("Snow in Oslo."), image]}
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
        {"role": "system", "content": [text("Plan mode is on.")]},
    ]
    second = ask(messages)
    assert (second.stop_reason, second.content[1].text) == ("end_turn", "Snow in Oslo.")
    assert "Plan mode is on." in gateway.prompts[-1] and "An image was left out" in gateway.prompts[-1]
    total = claude.beta.messages.count_tokens(**request(messages)).input_tokens
    assert total == second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= 0.9 * total

    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long\D*\d+ tokens > \d+ maximum"):
        ask([*messages, {"role": "user", "content": "word " * CONTEXT}])
