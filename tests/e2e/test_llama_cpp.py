"""Files that llama-quantize wrote, and llama-server as an upstream. LLAMA_CPP names their folder."""

import json
import math
import socket
import statistics
import subprocess
import time
from contextlib import contextmanager
from urllib.request import Request, urlopen

import openai
import pytest
from conftest import FIXTURES, LIMIT_SECONDS, run, serving, wait_until
from needs import LLAMA_CPP

pytestmark = pytest.mark.needs("llama.cpp")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = json.loads((FIXTURES / "smollm2.json").read_text())[MODEL]
QUESTION = {"messages": CASES[0]["messages"], "temperature": 0}
# llama-server scores one position a request, and shows only the likeliest tokens.
SCORED_POSITIONS, SHOWN_TOKENS = 100, 100


def fetch(url, body=None):
    with urlopen(Request(url, body and json.dumps(body).encode()), timeout=LIMIT_SECONDS) as response:
        return json.load(response)


@contextmanager
def llama_server(model, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def is_up():
        assert server.poll() is None
        try:
            return fetch(f"{url}/health")
        except OSError:
            return False

    command = [
        LLAMA_CPP / "llama-server",
        "--model",
        model,
        "--port",
        str(port),
        "--ctx-size",
        "8192",
        "--parallel",
        "1",
    ]
    with subprocess.Popen([*command, "--offline", *options], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_up)
            yield url
        finally:
            server.kill()


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_a_quantized_file_scores_as_in_llama_cpp(f16, tmp_path, kind):
    file = tmp_path / "model.gguf"
    subprocess.run([LLAMA_CPP / "llama-quantize", f16, file, kind], check=True, capture_output=True)
    (tmp_path / "models.toml").write_text('[models.chat]\nsource = "model.gguf"\ncontext = 1024')
    ids, exact = CASES[0]["scored_ids"][:SCORED_POSITIONS], CASES[0]["scored_logprobs"]

    with serving(tmp_path) as base_url:
        client = openai.OpenAI(base_url=base_url, api_key="unused")
        reply = client.chat.completions.create(model="chat", **QUESTION, max_tokens=16)
        assert "Paris" in reply.choices[0].message.content
        assert reply.usage.prompt_tokens == len(CASES[0]["prompt_ids"])
        scored = client.completions.create(model="chat", prompt=ids, max_tokens=0, echo=True, logprobs=0)
        ours = scored.choices[0].logprobs.token_logprobs

    theirs = {}
    with llama_server(file) as url:
        for at in range(1, len(ids)):
            body = {"prompt": ids[:at], "n_predict": 1, "n_probs": SHOWN_TOKENS, "temperature": 0}
            shown = fetch(f"{url}/completion", body).get("completion_probabilities") or [{"top_logprobs": []}]
            logprobs = {token["id"]: token["logprob"] for token in shown[0]["top_logprobs"]}
            if ids[at] in logprobs:
                theirs[at] = logprobs[ids[at]]

    def distance(a, b):
        return statistics.mean(abs(a[at] - b[at]) for at in theirs)

    our_error, their_error, between = distance(ours, exact), distance(theirs, exact), distance(ours, theirs)
    print(f"{kind}: aloft {our_error:.3f}, llama.cpp {their_error:.3f}, between them {between:.3f}")
    assert len(theirs) > len(ids) / 2
    assert math.isclose(our_error, their_error, rel_tol=0.1, abs_tol=0.015)
    # Each rounds the inputs of its products to 8 bits, in its own way.
    assert between < 0.1


def test_a_split_file_is_served_from_its_first_part(f16, tmp_path):
    command = [LLAMA_CPP / "llama-gguf-split", "--split-max-tensors", "100", f16, tmp_path / "m"]
    subprocess.run(command, check=True, capture_output=True)
    (tmp_path / "models.toml").write_text('[models.chat]\nsource = "m-00001-of-00003.gguf"\ncontext = 1024')
    with serving(tmp_path) as base_url:
        reply = openai.OpenAI(base_url=base_url, api_key="unused").chat.completions.create(model="chat", **QUESTION)
        assert reply.choices[0].message.content == CASES[0]["greedy_text"]


# aloft's tests read these files, so this shows that they are laid out as real ones are. gpt-oss is left out, since
# llama.cpp rounds the ends of YaRN's ramp, and its config says not to.
TINY_FILES = [file for file in sorted(FIXTURES.glob("models/*/model.gguf")) if "gpt_oss" not in file.parent.name]


@pytest.mark.parametrize("file", TINY_FILES, ids=lambda file: file.parent.name)
def test_llama_cpp_reads_each_tiny_file_as_transformers_reads_its_folder(file):
    expected = json.loads(file.with_name("expected.json").read_text())
    logits = expected["logits"][-1]
    total = math.log(sum(map(math.exp, logits)))
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--ctx-size", "256"]
    with llama_server(file, *exact, "--chat-template", "chatml", "--no-warmup") as url:
        body = {"prompt": expected["tokens"], "n_predict": 1, "n_probs": len(logits), "temperature": 0}
        shown = fetch(f"{url}/completion", body)["completion_probabilities"][0]["top_logprobs"]
    assert max(abs(token["logprob"] - logits[token["id"]] + total) for token in shown) < 0.1


@pytest.fixture(scope="module")
def upstream(f16, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    with llama_server(f16, "--slots") as url:
        prices = "input_usd_per_million = 1\noutput_usd_per_million = 2"
        (folder / "models.toml").write_text(f'[models.far]\nupstream = "{url}/v1"\n{prices}')
        with serving(folder) as base_url:
            yield url, openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0), folder


def test_llama_server_answers_through_the_gateway_streamed_or_not(upstream):
    _, client, _ = upstream
    reply = client.chat.completions.create(model="far", **QUESTION)
    assert (reply.model, reply.choices[0].message.content) == ("far", CASES[0]["greedy_text"])
    assert reply.usage.cost == pytest.approx((reply.usage.prompt_tokens + 2 * reply.usage.completion_tokens) / 1e6)
    assert reply.timings["predicted_n"] == reply.usage.completion_tokens

    options = {"stream_options": {"include_usage": True}, "extra_headers": {"Cache-Control": "no-store"}}
    with client.chat.completions.stream(model="far", **QUESTION, **options) as stream:
        folded = stream.get_final_completion()
    assert (folded.model, folded.choices[0].message.content) == ("far", CASES[0]["greedy_text"])
    assert folded.usage.cost == reply.usage.cost

    again = client.chat.completions.with_raw_response.create(model="far", **QUESTION)
    assert (again.headers["x-aloft-cache"], again.parse().usage.cost) == ("hit", 0)

    forced = client.completions.create(model="far", prompt="Hello", extra_body={"grammar": 'root ::= "aloft"'})
    assert forced.choices[0].text == "aloft"


def test_llama_server_counts_a_prompts_tokens_and_keeps_to_a_cap(upstream):
    _, client, _ = upstream
    counted = client.responses.input_tokens.count(model="far", input="Tell me a story.")
    reply = client.responses.create(model="far", input="Tell me a story.", max_output_tokens=5, temperature=0)
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (counted.input_tokens, 5)


def test_verify_finds_llama_server_close_to_the_file_that_it_serves(upstream, f16):
    _, _, folder = upstream
    report = json.loads(run(folder, "verify", str(f16), "--against", "far", "--max-tokens", "8", "--json"))
    [row] = report["rows"]
    assert row["divergence"] < 0.01
    assert row["top1"] > 0.9


def test_llama_servers_refusal_reaches_the_client(upstream):
    _, client, _ = upstream
    with pytest.raises(openai.BadRequestError, match="context"):
        client.completions.create(model="far", prompt="word " * 9000)


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_stops_llama_server(upstream, stream):
    url, client, folder = upstream

    def slot():
        return fetch(f"{url}/slots")[0]

    def failed():
        return json.loads(run(folder, "cost", "--json"))["failed_requests"]

    before = failed()
    body = json.dumps({"model": "far", "prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": stream})
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: slot()["is_processing"])
    # llama-server looks for a closed connection only after a second with no news, and a poll is news.
    time.sleep(3)
    assert not slot()["is_processing"]
    wait_until(lambda: failed() == before + 1)
