"""The fields that vLLM, SGLang, llama-server and LiteLLM add to OpenAI's, with real weights."""

import re
from pathlib import Path

import pytest
from conftest import serving
from engines import SMALL, assert_extensions_are_honoured, client_at, user
from huggingface_hub import snapshot_download

# The model has no tokens for filling in the middle, so three that it seldom uses are renamed.
RENAMED = {"<issue_start>": "<fim_prefix>", "<issue_comment>": "<fim_suffix>", "<issue_closed>": "<fim_middle>"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("extensions"), tmp_path_factory.mktemp("model")
    source = Path(snapshot_download(SMALL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"))
    for name in ("config.json", "tokenizer_config.json", "model.safetensors"):
        (model / name).symlink_to(source / name)
    tokenizer = (source / "tokenizer.json").read_text()
    (model / "tokenizer.json").write_text(re.sub("|".join(RENAMED), lambda found: RENAMED[found[0]], tokenizer))
    (folder / "models.toml").write_text(f"[models.m]\nsource = '{model}'\ncontext = 512\n")
    with serving(folder) as url:
        yield client_at(url)


def test_the_common_fields_are_honoured(client):
    assert_extensions_are_honoured(client)


def test_sampled_answers_match_their_regex(client):
    regex = r"[A-Z][a-z]{2,8} \d{3}-\d{2}"
    reply = client.chat.completions.create(model="m", messages=user("Hi"), n=8, extra_body={"guided_regex": regex})
    assert all(re.fullmatch(regex, choice.message.content) for choice in reply.choices)


def test_a_suffix_is_put_between_the_models_own_tokens(client):
    options = {"model": "m", "temperature": 0, "max_tokens": 4, "logprobs": 0}
    filled = client.completions.create(prompt="def add(a, b):", suffix="\nprint(1)", **options)
    written = client.completions.create(
        prompt="<fim_prefix>def add(a, b):<fim_suffix>\nprint(1)<fim_middle>", **options
    )
    assert filled.choices == written.choices and filled.usage.prompt_tokens == written.usage.prompt_tokens
