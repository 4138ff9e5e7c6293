"""Real gateways and workers supervise a scripted engine. test_vllm.py and test_llama_server.py run real ones."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import anthropic
import openai
import pytest
from conftest import decided, ready_workers, report, run, serving, wait_until
from engines import SMALL, assert_books_balance, client_at, content, disturbed, is_running, png, user, wait_for_replicas

FAKE = Path(__file__).with_name("fake_vllm.py")
LOCAL = "[pools.local]\nhourly_usd = 3.6\nmemory = '6 GiB'\n"
SPOT = "[pools.spot]\nprovider = 'process'\ntier = 'spot'\nhourly_usd = 1\nmin_machines = 2\nmemory = '3 GiB'\n"
GPUS = "".join(f"echo '{index}, GPU-{index}, NVIDIA H100, 81920, 5, 7, 70.5'\n" for index in range(4))


def model(folder, name="m", source=SMALL, engine="", more=""):
    command = json.dumps([sys.executable, str(FAKE)])
    settings = f"kind = 'vllm', command = {command}, env = {{ FAKE_FOLDER = '{folder}' }}{engine}"
    return f"[models.{name}]\nsource = '{source}'\nengine = {{ {settings} }}\n{more}\n"


def unknown_model(folder, **config):
    """A checkpoint whose architecture and text aloft knows nothing of."""
    source = folder / "novel"
    source.mkdir()
    config = {"model_type": "novel", "architectures": ["NovelForCausalLM"], "max_position_embeddings": 512} | config
    (source / "config.json").write_text(json.dumps(config))
    return source


def with_gpus(folder):
    """The variables with which `nvidia-smi` lists four."""
    nvidia_smi = folder / "nvidia-smi"
    nvidia_smi.write_text("#!/bin/sh\n" + GPUS)
    nvidia_smi.chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def notes(folder, name):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()] if (folder / name).exists() else []


def flag(start, name):
    return start["flags"][len(start["flags"]) - start["flags"][::-1].index(name)]


def write(folder, registry):
    (folder / "models.toml").write_text("[cache]\nsize = 0\n" + registry)


@contextmanager
def gateway(folder, registry, replicas=1, env=None):
    write(folder, registry)
    with serving(folder, env=env and os.environ | env, is_gentle=True) as url:
        wait_for_replicas(folder, "m", replicas, limit_seconds=60)
        yield client_at(url)


def chat(client, tokens=60, **options):
    return client.chat.completions.create(model="m", messages=user("Hello"), max_tokens=tokens, **options)


def serving_pid(folder):
    return notes(folder, "requests")[-1]["pid"]


def test_a_replica_reports_its_engine_and_requests_carry_their_workload(tmp_path):
    workloads = "[workloads.a]\npriority = 'critical'\n[workloads.b]\npriority = 'background'\n"
    registry = model(tmp_path, engine=", args = ['--fake-version', '0.99.0', '--max-model-len=7']") + LOCAL + workloads
    with gateway(tmp_path, registry, env={"ALOFT_JOIN_TOKEN": "secret", "HF_TOKEN": "kept"}) as client:
        [replica] = ready_workers(tmp_path)[0]["replicas"]
        assert (replica["kv_cache_tokens"], replica["batch_sequences"]) == (12_345, 7)
        assert replica["engine"]["version"] == "0.99.0" and replica["speed"]["decode_tokens_per_second"] > 0
        assert "has not been tested with 0.99.0" in run(tmp_path, "status")
        [start] = notes(tmp_path, "starts")
        assert start["flags"][-1] == "--max-model-len=7"
        assert "ALOFT_JOIN_TOKEN" not in start["env"] and start["env"]["HF_TOKEN"] == "kept"

        with pytest.raises(openai.BadRequestError, match="maximum context length is 400"):
            chat(client, 401)
        for name in "ab":
            usage = chat(client.with_options(api_key=run(tmp_path, "keys", "create", name).strip()), 20).usage
            assert usage.completion_tokens == 20 and usage.cost > 0
        a, b = notes(tmp_path, "requests")[-2:]
        assert a["cache_salt"] != b["cache_salt"] and a["priority"] < b["priority"]
    assert_books_balance(tmp_path)


@pytest.mark.parametrize("is_rendered", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "no progress"), (signal.SIGUSR1, "vllm failed")]
)
def test_a_stream_survives_a_dead_or_frozen_engine(tmp_path, is_rendered, fault, cause):
    source = unknown_model(tmp_path) if is_rendered else SMALL
    with gateway(tmp_path, model(tmp_path, source=source, engine=", stall_timeout = '2s'") + LOCAL) as client:
        expected = chat(client).choices[0].message.content
        stream = chat(client, stream=True, stream_options={"include_usage": True})
        chunks = list(disturbed(stream, 10, lambda: os.kill(serving_pid(tmp_path), fault)))
        assert content(chunks) == expected and chunks[-1].usage.completion_tokens == 60
        first, _ = notes(tmp_path, "starts")
        assert not is_running(first["pid"]) and not is_running(first["child"])
        assert cause in decided(tmp_path, "failed")[0]


def test_an_answer_that_resumes_differently_ends_in_an_error(tmp_path):
    with gateway(tmp_path, model(tmp_path, source=unknown_model(tmp_path)) + LOCAL) as client:
        (tmp_path / "garble").touch()
        heard = []
        with pytest.raises(openai.APIError, match="did not continue the same answer"):
            heard.extend(disturbed(chat(client, stream=True), 10, lambda: os.kill(serving_pid(tmp_path), 9)))
        assert "word9" in content(heard) and "other" not in content(heard)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM])
def test_streams_leave_a_worker_that_ends_and_its_engine_goes_with_it(tmp_path, fault):
    with gateway(tmp_path, model(tmp_path) + SPOT, replicas=2) as client:
        expected, starts = chat(client).choices[0].message.content, notes(tmp_path, "starts")
        reply = client.chat.completions.with_raw_response.create(
            model="m", messages=user("Hello"), max_tokens=60, stream=True
        )
        [worker] = [each for each in ready_workers(tmp_path) if each["id"] == reply.headers["x-aloft-worker"]]
        [engine] = [start for start in starts if start["pid"] == serving_pid(tmp_path)]
        assert content(disturbed(reply.parse(), 0, lambda: os.kill(int(worker["instance"]), fault))) == expected
        wait_until(lambda: not is_running(engine["pid"]) and not is_running(engine["child"]))
        assert not Path(engine["env"]["ALOFT_ENGINE_FOLDER"]).exists()
    wait_until(lambda: not any(is_running(start["child"]) for start in notes(tmp_path, "starts")))
    assert_books_balance(tmp_path)


def test_a_failure_to_start_shows_the_engines_cause_and_is_tried_again(tmp_path):
    (tmp_path / "fail").touch()
    write(tmp_path, model(tmp_path) + LOCAL)
    with serving(tmp_path) as url:
        assert "ValueError: No available memory" in wait_until(
            lambda: report(tmp_path, "status")["models"][0]["problem"]
        )
        (tmp_path / "fail").unlink()
        assert chat(client_at(url), 2).usage.completion_tokens == 2


def test_a_swap_is_rolled_back_if_the_new_engine_fails(tmp_path):
    fixed = "kv_cache = '100 MiB'"
    with gateway(tmp_path, model(tmp_path, more=fixed) + LOCAL) as client:
        broken = model(tmp_path, more=fixed).replace(str(FAKE), "/no/such/engine.py")
        write(tmp_path, broken + LOCAL)
        reload = subprocess.run([os.environ["ALOFT_BINARY"], "reload"], cwd=tmp_path, capture_output=True, text=True)
        assert reload.returncode == 1 and "did not start" in reload.stderr
        assert chat(client, 2) and len(notes(tmp_path, "starts")) == 1

        write(tmp_path, model(tmp_path, engine=", args = ['--new']", more=fixed) + LOCAL)
        run(tmp_path, "reload")
        old, new = notes(tmp_path, "starts")
        assert chat(client, 2) and serving_pid(tmp_path) == new["pid"]
        wait_until(lambda: not is_running(old["pid"]))


def test_an_engine_that_fills_its_device_makes_way_for_its_successor(tmp_path):
    with gateway(tmp_path, model(tmp_path) + LOCAL) as client:
        write(tmp_path, model(tmp_path) + model(tmp_path, name="other") + LOCAL)
        run(tmp_path, "reload")
        alone, *together = notes(tmp_path, "starts")
        assert chat(client, 2) and not is_running(alone["pid"])
        kv_bytes = [int(flag(start, "--kv-cache-memory-bytes")) for start in (alone, *together)]
        assert len(together) == 2 and kv_bytes[0] > sum(kv_bytes[1:])


def test_a_model_scales_to_zero_and_answers_a_batch(tmp_path):
    with gateway(tmp_path, model(tmp_path, more="min_replicas = 0\nidle_timeout = '1s'") + LOCAL, replicas=0) as client:
        assert not notes(tmp_path, "starts") and chat(client, 2)
        wait_until(lambda: not is_running(notes(tmp_path, "starts")[0]["pid"]))

        body = {"model": "m", "messages": user("Hello"), "max_tokens": 3}
        line = {"method": "POST", "url": "/v1/chat/completions", "body": body}
        lines = "\n".join(json.dumps(line | {"custom_id": str(number)}) for number in range(20))
        file = client.files.create(file=("lines.jsonl", lines.encode()), purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint=line["url"], completion_window="24h")
        wait_until(lambda: client.batches.retrieve(batch.id).status == "completed")
        assert client.batches.retrieve(batch.id).request_counts.completed == 20


def test_gpus_are_dealt_out_in_groups_and_shared_by_count(tmp_path):
    pool = "[pools.local]\nhourly_usd = 3.6\n[pools.local.models.wide]\ngpus = 4\nengine = { args = ['--wide'] }\n"
    registry = model(tmp_path, more="gpus = 2") + model(tmp_path, name="wide") + pool
    with gateway(tmp_path, registry, env=with_gpus(tmp_path)) as client:
        wait_for_replicas(tmp_path, "wide", 1)
        starts = {start["env"]["CUDA_VISIBLE_DEVICES"]: start for start in notes(tmp_path, "starts")}
        assert sorted(starts) == ["GPU-0,GPU-1", "GPU-0,GPU-1,GPU-2,GPU-3", "GPU-2,GPU-3"]
        pair, wide = starts["GPU-0,GPU-1"], starts["GPU-0,GPU-1,GPU-2,GPU-3"]
        assert (flag(pair, "--tensor-parallel-size"), flag(wide, "--tensor-parallel-size")) == ("2", "4")
        assert wide["flags"][-1] == "--wide"
        assert 0.3 < sum(float(flag(start, "--gpu-memory-utilization")) for start in (pair, wide)) <= 0.9
        assert wait_until(lambda: ready_workers(tmp_path)[0]["gpus"])[3]["power_watts"] == 70.5

        # One group's failure leaves the replica open, and its stream goes on in the other.
        with ThreadPoolExecutor() as threads:
            answers = [threads.submit(chat, client, 200) for _ in range(2)]
            wait_until(
                lambda: (
                    sum(
                        each.get("sampling_params", {}).get("max_tokens") == 200 for each in notes(tmp_path, "requests")
                    )
                    == 2
                )
            )
            assert len({each["pid"] for each in notes(tmp_path, "requests")[-2:]}) == 2
            os.kill(pair["pid"], signal.SIGKILL)
            assert len({answer.result().choices[0].message.content for answer in answers}) == 1
        assert not decided(tmp_path, "failed")
    assert_books_balance(tmp_path)


def test_an_engine_that_cannot_restart_is_shown_and_leaves_the_others_serving(tmp_path):
    with gateway(tmp_path, model(tmp_path) + "[pools.local]\n", env=with_gpus(tmp_path)) as client:
        (tmp_path / "fail").touch()
        lost, *others = notes(tmp_path, "starts")
        os.kill(lost["pid"], signal.SIGKILL)
        wait_until(lambda: "No available memory" in run(tmp_path, "status"))
        engine = ready_workers(tmp_path)[0]["replicas"][0]["engine"]
        assert (engine["instances"], len(engine["down"])) == (3, 1)
        assert chat(client, 5).usage.completion_tokens == 5 and all(is_running(each["pid"]) for each in others)


def test_a_model_whose_engine_is_not_installed_is_refused_before_anything_restarts(tmp_path):
    with gateway(tmp_path, model(tmp_path) + LOCAL):
        absent = f"[models.other]\nsource = '{SMALL}'\nengine = {{ kind = 'vllm', command = ['/absent/python'] }}\n"
        write(tmp_path, model(tmp_path) + absent + LOCAL)
        wait_until(lambda: "`/absent/python` is not installed" in run(tmp_path, "status"))
        assert [is_running(start["pid"]) for start in notes(tmp_path, "starts")] == [True]


@pytest.mark.parametrize("is_rendered", [False, True])
def test_a_clients_salt_divides_its_workloads_cache(tmp_path, is_rendered):
    source = unknown_model(tmp_path) if is_rendered else SMALL
    with gateway(tmp_path, model(tmp_path, source=source) + LOCAL) as client:
        for salt in ("a", "a", "b", None):
            chat(client, 1, extra_body={"cache_salt": salt})
        salts = [request["cache_salt"] for request in notes(tmp_path, "requests")[-4:]]
        assert salts[0] == salts[1] and len(set(salts)) == 3


def test_moving_to_the_gpus_takes_a_restart(tmp_path):
    write(tmp_path, "[models.m]\nupstream = 'http://127.0.0.1:1'\n")
    with serving(tmp_path, env=(env := os.environ | with_gpus(tmp_path))):
        write(tmp_path, model(tmp_path))
        command = [os.environ["ALOFT_BINARY"], "reload"]
        assert (
            "takes a restart" in subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stderr
        )


def test_an_engine_renders_what_aloft_cannot(tmp_path):
    (tmp_path / "encoder").mkdir()
    encoder = model(tmp_path, name="e", source=unknown_model(tmp_path / "encoder", architectures=["NovelModel"]))
    with gateway(tmp_path, model(tmp_path, source=unknown_model(tmp_path)) + encoder + LOCAL) as client:
        reply = chat(client, 3, n=2, extra_body={"kv_transfer_params": {"remote_host": "x"}, "min_tokens": 1})
        assert [choice.message.content for choice in reply.choices] == ["word0 word1 word2 "] * 2
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.model) == (9, 6, "m")
        sent = notes(tmp_path, "requests")[-1]
        assert sent["min_tokens"] == 1 and "kv_transfer_params" not in sent and "token_ids" not in reply.to_json()

        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png(255, 0, 0)}}
        messages = anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key="unused").messages
        assert messages.create(model="m", messages=user([image]), max_tokens=9_000).usage.output_tokens == 50
        assert notes(tmp_path, "requests")[-1]["messages"][0]["content"][0]["image_url"]["url"].startswith(
            "data:image/png"
        )
        result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
        assert messages.create(model="m", messages=user([result]), max_tokens=3).usage.output_tokens == 3
        assert "An image was left out" in notes(tmp_path, "requests")[-1]["messages"][0]["content"]
        assert messages.count_tokens(model="m", messages=user("Hello")).input_tokens == 77
        with pytest.raises(openai.BadRequestError, match="must come inline"):
            client.responses.create(
                model="m", input=user([{"type": "input_image", "image_url": "http://127.0.0.1:1/a"}])
            )
        with pytest.raises(openai.BadRequestError, match="prompt is too long.*maximum context length"):
            chat(client, 401, stream=True)

        embedding = client.embeddings.create(model="e", input="Hello")
        assert embedding.data[0].embedding == pytest.approx([0.6, 0.8]) and embedding.usage.cost > 0
