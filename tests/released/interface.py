"""Takes the program through each state that a user can see, and notes what it shows there."""

import json
import re
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any

from facts import Facts
from harness import (
    HERE,
    Gateway,
    Mock,
    Project,
    Reply,
    chat,
    command_pool,
    json_lines,
    wait_for,
    write_decoder,
    write_encoder,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from stored import live_on_postgres, waiting_batches

TRANSPORT_HEADERS = {"connection", "content-length", "date", "transfer-encoding"}
# Most replies have these, so they are noted once for each status.
USUAL_HEADERS = ("access-control-expose-headers", "vary", "x-ratelimit-")
FIXED_HEADERS = {"content-type", "x-aloft-cache", "x-should-retry"}
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
LOCAL = '[pools.local]\nhourly_usd = 3.6\ndevice = "cpu"\nmemory = "256 MiB"\nthreads = 1\n'


def note(facts: Facts, subject: str, reply: Reply) -> Reply:
    facts.words(subject, "status", str(reply.status))
    for name, value in reply.headers.items():
        if name.startswith(USUAL_HEADERS):
            facts.words("usual headers", str(reply.status), name)
        elif name not in TRANSPORT_HEADERS:
            facts.words(subject, "headers", f"{name}={value.split(';')[0]}" if name in FIXED_HEADERS else name)
    if reply.headers.get_content_type() == "application/json":
        facts.json(subject, json.loads(reply.text))
    elif reply.headers.get_content_type() == "text/event-stream":
        for event, data in re.findall(r"^(?:event: (.*)\n)?data: (.*)", reply.text, re.M):
            if data == "[DONE]":
                facts.words(subject, "end", data)
            else:
                facts.json(subject, json.loads(data), event)
    return reply


def note_logs(facts: Facts, project: Project, *messages: str) -> None:
    for line in (line for path in project.folder.glob("*.log") for line in json_lines(path)):
        if line["message"] in messages:
            facts.json(f"log: {line['message']}", line)


def commands(facts: Facts, project: Project) -> None:
    """Every flag, and the commands that need no gateway."""

    def note_help(command: str) -> None:
        text = project.run(f"{command} --help")
        flags = re.findall(r"^ {2,6}(?:(-\w), )?(--[\w-]+)( <)?", text, re.M)
        words = [word for short, flag, value in flags for word in (short, flag + "=" * bool(value)) if word]
        facts.words("flags", f"aloft{command}", *words, *re.findall(r"\[env: (\w+)", text))
        for listing in re.findall(r"^Commands:\n((?:.+\n)+)", text, re.M):
            for name in set(re.findall(r"^  (\S+)", listing, re.M)) - {"help"}:
                note_help(f"{command} {name}")

    note_help("")
    for shell in ("bash", "zsh", "fish", "elvish", "powershell"):
        assert project.run(f"completions {shell}")
    shutil.copytree(HERE / "inputs", project.folder, dirs_exist_ok=True)
    # `size` reads the whole registry, and acts on none of it.
    for registry in ("every-key.toml", "other-keys.toml"):
        project.run(f"size ./tiny --config {registry}")
    others = '[pools.rack]\nprovider = "manual"\n[pools.small]\nprovider = "manual"\nmemory = "1 KiB"\n'
    models = '[models.chat]\nsource = "tiny"\n[models.hosted]\nupstream = "http://127.0.0.1:1"\n'
    project.write("models.toml", LOCAL + others + models + "[models.canary]\nsplit = { chat = 9, hosted = 1 }")
    project.write("prompts.jsonl", '{"prompt": "Say a.", "expected": "a"}\n')
    for line, code in [
        ("check", 0),
        ("size chat --gpu L4", 0),
        ("size chat --memory 2GiB --concurrency 10000", 1),
        ("verify chat --prompts prompts.jsonl --max-tokens 2 --precision q8,bf16 --max-divergence 1", 0),
        ("gpu-check --device cpu --layers 0 --precision bf16 --sequences 1,64 --prompt-tokens 4 --python absent", 0),
        ("simulate scenario.toml", 0),
        ("plan scenario.toml", 0),
    ]:
        facts.json(f"aloft {line}", project.json(line, code))


def api(facts: Facts, project: Project) -> None:
    """One gateway with an embedded worker and upstreams."""
    mock = Mock(project)
    write_encoder(project.folder / "embed", "bert")
    write_encoder(project.folder / "rank", "bert-reranker")
    registry = f"""{LOCAL}
        [server]
        data_dir = "gateway"
        max_body = "64 KiB"
        cors_origins = ["https://app.example.com"]
        [tracing]
        otlp_url = "{mock.url}"
        [notifications]
        webhook_url = "{mock.url}/hook"
        [models]
        chat = {{ source = "tiny", aliases = ["other-name"], tool_format = "hermes" }}
        embed = {{ source = "embed" }}
        rank = {{ source = "rank" }}
        hosted = {{ upstream = "{mock.url}", input_usd_per_million = 1, output_usd_per_million = 2 }}
        down = {{ upstream = {{ url = "{mock.url}/down", retries = 0 }}, hourly_usd = 1 }}
        backed = {{ upstream = {{ url = "{mock.url}/down", retries = 0 }}, fallback = "chat" }}
        canary = {{ split = {{ chat = 9, hosted = 1 }} }}
        [workloads]
        limited = {{ limits = {{ requests_per_minute = 1 }} }}
        broke = {{ budget = {{ usd = 0, per = "day" }}, priority = "background" }}
        [workloads.search]
        owner = "team"
        budget = {{ usd = 100, action = "warn" }}
        limits = {{ requests_per_minute = 10000, tokens_per_minute = 1000000 }}
    """
    project.write("models.toml", registry)
    gateway = Gateway(project)

    def ask(route: str, body: Any = None, case: str = "", headers: dict[str, str] | None = None) -> Reply:
        subject = re.sub(r"[\w-]*[0-9a-f]{12,}", "ID", route) + (case and f", {case}")
        return note(facts, subject, gateway.ask(route, body, headers))

    def command(line: str, case: str = "") -> Any:
        printed = project.json(line)
        facts.json("aloft " + re.sub("[0-9a-f]{12}", "ID", line) + (case and f", {case}"), printed)
        return printed

    command("status", "at the start")
    gateway.key = command("keys create search --name staging")["key"]
    inference(ask)
    storage(facts, gateway, mock, ask)

    def key_of(workload: str) -> dict[str, str]:
        return {"authorization": "Bearer " + ask("POST /admin/keys", {"workload": workload}).json()["key"]}

    limited, route = key_of("limited"), "POST /v1/chat/completions"
    gateway.ask(route, chat("chat"), limited)
    for case, body, headers in [
        ("over a rate limit", chat("chat"), limited),
        ("over budget", chat("chat"), key_of("broke")),
        ("with a wrong key", chat("chat"), {"authorization": "Bearer wrong"}),
        ("for no model", chat("absent"), None),
        ("not JSON", "{", None),
        ("with a bad value", chat("chat", n=0), None),
        ("with an unsupported field", chat("chat", use_beam_search=True), None),
        ("too long", chat("chat", "a" * 5000), None),
        ("too large", chat("chat", "a" * 70_000), None),
        ("on an upstream that is down", chat("down"), None),
    ]:
        ask(route, body, case, headers)
    gateway.ask(route, chat("backed")).json()
    ask("POST /v1/messages", chat("absent"), "for no model")
    origin = {"origin": "https://app.example.com", "access-control-request-method": "POST"}
    ask("OPTIONS /v1/chat/completions", headers=origin)
    ask("GET /v1/models", None, "for Anthropic", {"anthropic-version": "2023-06-01"})
    for path in ("/v1/models", "/v1/models/other-name", "/health", "/ready", "/ready?model=chat", "/ui", "/metrics"):
        ask(f"GET {path}")
    for path in ("/absent", "/v1/chat/completions", "/v1/files/absent"):
        ask(f"GET {path}")
    for path, methods in gateway.get("/openapi.json")["paths"].items():
        facts.words("GET /openapi.json", path, *(set(methods) - {"parameters"}))

    ask("POST /admin/playground?workload=search", chat("chat"))
    ask("POST /admin/overrides", {"workload": "search", "usd": 1, "by": "ann", "reason": "launch"})
    command("budget override search --usd 2 --by ann")
    ask(f"DELETE /admin/keys/{ask('POST /admin/keys', {'workload': 'search'}).json()['id']}")
    command(f"keys revoke {project.json('keys create search')['id']}")
    for line in ("keys list", "budget", "cost --by workload,owner,model,pool,tier,day,tag:team", "cost --by tag"):
        command(line)
    for form in ("--csv", "--focus"):
        facts.words(f"aloft cost {form}", "columns", *project.run(f"cost {form}").splitlines()[0].split(","))
    for path in ("keys", "workloads", "cost?by=model&since=1d", "history"):
        ask(f"GET /admin/{path}")
    facts.words("aloft health", "prints", project.run("health").strip())

    project.write("models.toml", registry + "[cache]\nttl = '1s'")
    command("reload")
    ask("POST /admin/reload")
    project.write("models.toml", registry + "mistake = 1")
    ask("POST /admin/reload", None, "refused")
    project.run("reload", code=1)
    wait_for("a refusal", lambda: gateway.get("/admin/status")["registry"]["state"] == "refused")
    # Its ejection lasts only seconds.
    gateway.ask(route, chat("down"))
    ask("GET /admin/status", None, "after requests and a refused reload")
    ask("GET /ready?model=down")
    wait_for("idle time to be billed", lambda: "aloft_idle_usd_total{" in gateway.ask("GET /metrics").text)
    facts.metrics(gateway.ask("GET /metrics").text)
    facts.json("webhook", json.loads(wait_for("a notification", lambda: mock.bodies("/hook"))[0]))

    gateway.stop()
    facts.words("aloft serve", "SIGTERM", f"exit={gateway.process.returncode}")
    note_logs(facts, project, "request", "ready", "loaded", "notification", "reloaded, but these take a restart")
    for export in mock.bodies("/v1/traces"):
        for resource in ExportTraceServiceRequest.FromString(export).resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                attributes = (f"{field.key}:{field.value.WhichOneof('value')}" for field in span.attributes)
                facts.words("spans", span.name, f"kind={span.kind}", *attributes)
    with closing(sqlite3.connect(project.folder / "gateway" / "aloft.db")) as ledger:
        note_schema(facts, "ledger", ledger)


def inference(ask: Callable[..., Reply]) -> None:
    function = {"name": "look", "parameters": SCHEMA}
    tags = {"x-aloft-tags": "team=a"}
    for case in ("a miss", "a hit"):
        ask("POST /v1/chat/completions", chat("chat", "Hello " * 8, temperature=0), case, tags)
    for stream in (False, True):
        usage: dict[str, Any] = {"stream_options": {"include_usage": True}} if stream else {}
        prompt = {"model": "chat", "prompt": "Hello", "max_tokens": 2, "logprobs": 1, "echo": True}
        response = {"input": "Hello", "max_output_tokens": 16}
        tool: dict[str, Any] = {
            "tools": [{"type": "function", "function": function}],
            "tool_choice": "required",
            "max_tokens": 200,
        }
        for route, case, body in [
            ("chat/completions", "logprobs", chat("chat", logprobs=True, top_logprobs=1, **usage)),
            ("chat/completions", "a tool call", chat("chat", temperature=0, parallel_tool_calls=False, **tool)),
            ("chat/completions", "an upstream", chat("hosted", **usage)),
            ("completions", "logprobs", prompt | usage),
            ("responses", "text", response | {"model": "chat"}),
            ("responses", "a tool call", response | {"model": "hosted", "tools": [{"type": "function", **function}]}),
            ("messages", "text", chat("chat")),
            ("messages", "a tool call", chat("hosted", tools=[{"name": "look", "input_schema": SCHEMA}])),
        ]:
            reply = ask(f"POST /v1/{route}", body | {"stream": stream}, case + ", streamed" * stream)
            assert reply.status == 200, reply.text
    ask("POST /v1/messages/count_tokens", chat("chat")).json()
    ask("POST /v1/responses/input_tokens", {"model": "chat", "input": "Hello"}).json()
    for form in ("float", "base64"):
        ask("POST /v1/embeddings", {"model": "embed", "input": [f"cat {form}"], "encoding_format": form}, form).json()
    for version in ("v1", "v2"):
        body = {"model": "rank", "query": "cat", "documents": ["a cat"], "return_documents": True}
        ask(f"POST /{version}/rerank", body).json()


def storage(facts: Facts, gateway: Gateway, mock: Mock, ask: Callable[..., Reply]) -> None:
    response = gateway.ask("POST /v1/responses", {"model": "hosted", "input": "Hello"}).json()["id"]
    for route in ("GET /v1/responses/{}", "GET /v1/responses/{}/input_items", "DELETE /v1/responses/{}"):
        ask(route.format(response)).json()
    file = note(facts, "POST /v1/files", gateway.upload([{}])).json()["id"]
    for route in ("GET /v1/files", "GET /v1/files/{}", "GET /v1/files/{}/content", "DELETE /v1/files/{}"):
        ask(route.format(file))

    batch = gateway.batch_when(
        note(facts, "POST /v1/batches", gateway.batch(chat("chat"), chat("chat", n=0))), "completed"
    )
    ask(f"GET /v1/batches/{batch['id']}", None, "completed")
    ask(f"POST /v1/batches/{batch['id']}/cancel", None, "completed")
    for name in ("output_file_id", "error_file_id"):
        facts.json(f"a batch's {name}", gateway.get(f"/v1/files/{batch[name]}/content"))
    facts.json("a failed batch", gateway.batch_when(gateway.batch(chat("chat"), url="/v1/embeddings"), "failed"))
    held = gateway.batch(chat("hosted", "wait"))
    mock.wait_until_holding(1)
    facts.json("a batch in progress", gateway.batch_when(held, "in_progress"))
    gateway.ask(f"POST /v1/batches/{held.json()['id']}/cancel").json()
    batch = gateway.batch_when(held, "cancelled")
    facts.json("a cancelled batch", batch)
    facts.json("a cancelled batch's error_file_id", gateway.get(f"/v1/files/{batch['error_file_id']}/content"))
    ask("GET /v1/batches?limit=1")


def note_schema(facts: Facts, name: str, database: sqlite3.Connection) -> None:
    for (table,) in database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
        columns = database.execute("SELECT name, type FROM pragma_table_info(?)", [table])
        facts.words(f"{name}'s tables", table, *(f"{column}:{kind}" for column, kind in columns))
    for version, checksum in database.execute("SELECT version, checksum FROM _sqlx_migrations"):
        facts.words(f"{name}'s migrations", str(version), checksum.hex())


def loadtest(facts: Facts, project: Project) -> None:
    project.write("models.toml", LOCAL + '[models.chat]\nsource = "tiny"\nbatch_sequences = 2\ncontext = 512')
    gateway = Gateway(project)
    options = f"--url {gateway.url} --input-tokens 8 --output-tokens 8"
    facts.json("aloft loadtest", project.json(f"loadtest {options} --concurrency 2 --requests 4 --first-token 5min"))
    # No server is this fast, so the rate only falls.
    sweep = project.json(f"loadtest {options} --sweep --duration 200ms --first-token 1us", code=1)["sweep"]
    assert sweep.pop("limit") in ("prefill", "generator")
    facts.json("aloft loadtest --sweep", sweep)
    facts.words("profile.toml", "keys", *re.findall(r"^(\w+) =", (project.folder / "profile.toml").read_text(), re.M))


def fleet(facts: Facts, project: Project) -> None:
    """Machines of each kind in each state, and every decision but `adopt`, which is in stored.py."""
    # Its steps must outweigh the time between them, for a worker to count as busy.
    write_decoder(project.folder / "wide", width=1024)
    # Unlike any other, or the gateway would have another copy to send.
    write_decoder(project.folder / "broken", width=64)
    registry = """
        server.data_dir = "gateway"
        fleet.max_hourly_usd = 100
        [models]
        chat = { source = "tiny", pools = ["cloud"] }
        wide = { source = "wide", pools = ["rack", "small"], batch_sequences = 1, precision = "f32" }
        rare = { source = "tiny", pools = ["here"], min_replicas = 0, idle_timeout = "1s" }
        broken = { source = "broken", pools = ["cloud"], min_replicas = 0, queue_timeout = "1s" }
        [pools]
        rack = { provider = "manual", threads = 1 }
        small = { provider = "manual", threads = 1, tier = "on-demand", hourly_usd = 1, idle_timeout = "1s" }
        here = { provider = "process", threads = 1, memory = "256 MiB", hourly_usd = 1, max_lifetime = "10s" }
    """
    registry += command_pool("cloud", 'tier = "spot"\nhourly_usd = 1\nmax_lifetime = "1h"')
    project.write("models.toml", registry + command_pool("sold-out", "hourly_usd = 2\nmin_machines = 1"))
    gateway = Gateway(project)

    def machine(pool: str, state: str) -> None:
        part = "departing" if state in ("lost", "ending") else "workers"
        worker = gateway.find(part, pool=pool, state=state)
        facts.json(f"status: {part}, {state} in {pool}", worker)
        facts.json(f"audit: {state} in {pool}", gateway.find("machines", "/admin/audit", pool=pool, state=state))
        facts.metrics("\n".join(re.findall(f'aloft_machines.*state="{state}".*', gateway.ask("GET /metrics").text)))

    def decided(action: str) -> None:
        facts.json("status: decisions", gateway.find("decisions", action=action))

    def join(pool: str, name: str, memory: str) -> Any:
        token = project.json(f"keys create --pool {pool}")
        facts.json("aloft keys create --pool", token)
        return project.worker(name, token["key"], "worker", "--join", gateway.url, "--pool", pool, "--memory", memory)

    def stream(**fields: Any) -> Any:
        return gateway.send("POST /v1/chat/completions", chat("wide", stream=True, **fields))

    order = wait_for("a launch", lambda: [call for call in project.calls("launch") if call["pool"] == "cloud"])[0]
    gateway.find("workers", instance=f"i-{order['machine']}")
    machine("cloud", "booting")
    facts.json("status: a model with no worker", gateway.find("models", name="wide"))
    note(facts, "GET /ready?model=wide, with no worker", gateway.ask("GET /ready?model=wide"))
    project.boot("cloud")
    machine("cloud", "ready")
    (project.folder / "broken" / "model.safetensors").write_text("")
    refused = gateway.send("POST /v1/chat/completions", chat("broken"))

    gateway.ask("POST /v1/chat/completions", chat("rare")).json()
    wait_for("its steps to be reported", lambda: gateway.find("workers", pool="here")["last_minute"]["batch"])
    facts.json("status: a process worker", gateway.find("workers", pool="here", state="ready"))
    join("small", "small", "1MiB")
    facts.json("audit: an idle machine", gateway.find("machines", "/admin/audit", pool="small", idle=True))
    facts.json("status: a pool that has booted a machine", gateway.find("pools", name="cloud"))

    crowd, first = stream(n=128, max_tokens=4000), join("rack", "first", "256MiB")

    def limited() -> Any:
        worker = gateway.find("workers", pool="rack", state="ready")
        return worker["last_minute"]["limit"] == "seats" and worker

    facts.json("status: a full manual worker", wait_for("a worker to be limited by `seats`", limited))
    crowd.close()
    gateway.find("workers", pool="rack", sequences=0)
    moved = stream(max_tokens=4000)
    response = moved.getresponse()
    assert any(b'"content":"a' in line for line in response)
    first.kill()
    machine("rack", "lost")
    join("rack", "second", "256MiB")
    wait_for("the next worker to take it up", lambda: gateway.find("workers", pool="rack")["last_minute"]["batch"])
    moved.close()
    facts.words("log: request", ".", f"workers={gateway.logged('request', 'workers')['workers']}")
    crowd = stream(n=128, max_tokens=4000)
    crowd.getresponse()
    facts.json("aloft drain", project.json(f"drain {gateway.find('workers', pool='rack')['id']}"))
    facts.words("status: workers", ".", f"state={gateway.find('workers', pool='rack')['state']}")
    crowd.close()

    project.write("stuck", "")
    orphan = {"instance": "i-stray", "deployment": order["deployment"], "pool": "cloud", "machine": "cloud-stray"}
    project.write("i-stray.machine", json.dumps(orphan))
    decided("failed")
    refused.close()
    note(facts, "DELETE /admin/workers/ID", gateway.ask(f"DELETE /admin/workers/{order['machine']}"))
    machine("cloud", "ending")
    facts.json("audit: an orphan", gateway.find("machines", "/admin/audit", instance="i-stray"))
    actions = "launch join ready load unload hold misfit idle lost drain end replace orphan trouble failing failed"
    for action in actions.split():
        decided(action)
    facts.json("status: a pool that cannot launch", gateway.find("pools", name="sold-out", machines=0))
    facts.json("aloft audit", project.json("audit") | {"machines": []})
    facts.json("status: the fleet", {"max_hourly_usd": gateway.get("/admin/status")["max_hourly_usd"]})
    facts.metrics("\n".join(re.findall(".*aloft_(?:decisions|fleet|pool).*", gateway.ask("GET /metrics").text)))
    gateway.stop()

    facts.json("aloft audit, with no gateway", project.json("audit"))
    for program in ("launch", "list", "terminate"):
        facts.json(f"the command provider's {program}", project.calls(program))
    flags = (word for word in order["worker_arguments"] if re.fullmatch("worker|--.*", word))
    facts.words("the command provider's launch", "worker_arguments", *flags)
    note_logs(facts, project, "decision", "joined")


def cluster(facts: Facts, project: Project) -> None:
    """A gateway on PostgreSQL, its standby, and what it keeps on disk in an outage."""

    def look(when: str, gateway: Gateway) -> None:
        if when == "up":
            note(facts, "GET /health, active", gateway.ask("GET /health"))
            standby = Gateway(project, name="standby", until="standing by")
            for route in ("GET /health", "GET /ready"):
                note(facts, f"{route}, on a standby", standby.ask(route))
            facts.metrics(standby.ask("GET /metrics").text)
            standby.stop()
        facts.json(f"status: the ledger, with the database {when}", gateway.get("/admin/status")["ledger"])

    live_on_postgres(project, look)
    note_logs(facts, project, "this gateway is now the active one")
    for batch in waiting_batches(project):
        facts.json("spool's JSON", batch | {"attachments": {}})
        facts.json("spool's JSON", list(batch["attachments"].values()), ".attachments")


PARTS = {part.__name__: part for part in (commands, api, loadtest, fleet, cluster)}


def observe(part: str) -> Facts:
    facts = Facts()
    with Project() as project:
        PARTS[part](facts, project)
    return facts
