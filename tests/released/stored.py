"""Has the program fill a ledger, a spool and a profile, and reads them back through it.

The databases are kept as SQL. Their times are moved on by whole days before use, or retention would delete the rows.
"""

import hashlib
import json
import re
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

from harness import HERE, Gateway, Mock, Postgres, Project, chat, command_pool, wait_for

STORED = HERE / "stored"
DAY = 86_400


def configure(project: Project, database: Postgres | None) -> Mock:
    mock = Mock(project)
    registry = f"""
        server.data_dir = "gateway"
        {f'server.database = "{database.url}"' if database else ""}
        workloads.search = {{ owner = "team", budget = {{ usd = 100 }} }}
        models.chat = {{ source = "tiny", pools = ["cloud"] }}
        models.hosted = {{ upstream = "{mock.url}", input_usd_per_million = 1, output_usd_per_million = 2 }}
        pools.rack = {{ provider = "manual", threads = 1, memory = "256 MiB" }}
    """
    project.write("models.toml", registry + command_pool("cloud", 'tier = "spot"\nhourly_usd = 3.6'))
    return mock


def live(project: Project, mock: Mock) -> tuple[Gateway, Any]:
    """Leaves a row in each table. Returns with a machine rented, and a batch half done."""
    gateway = Gateway(project)
    worker = project.boot("cloud")
    gateway.key = project.json("keys create search --name staging")["key"]
    revoked = project.json("keys create default")
    project.run(f"keys revoke {revoked['id']}")
    project.run("budget override search --usd 5 --by ann --reason launch")
    for body in [chat("chat", "Hello " * 8, temperature=0)] * 2 + [chat("chat", "Hello " * 8), chat("absent")]:
        gateway.ask("POST /v1/chat/completions", body, {"x-aloft-tags": "team=ü".encode().decode("latin-1")})
    gateway.ask("POST /v1/responses", {"model": "hosted", "input": "Remember me"}).json()
    gateway.batch_when(gateway.batch(chat("hosted"), chat("hosted", n=0)), "completed")
    gateway.batch_when(gateway.batch(chat("hosted"), url="/v1/embeddings"), "failed")
    half_done = gateway.batch(chat("hosted"), chat("hosted", "wait"))
    wait_for("a line", lambda: gateway.batch_when(half_done, "in_progress")["request_counts"]["completed"])
    mock.wait_until_holding(1)
    known = {
        "key": gateway.key,
        "revoked_key": revoked["key"],
        "pool_token": project.json("keys create --pool rack")["key"],
        "launch_token": project.calls("launch")[0]["join_token"],
        "machine": json.loads(next(project.folder.glob("*.machine")).read_text()),
        "half_done": half_done.json()["id"],
    }
    project.write("known.json", json.dumps(known))
    return gateway, worker


def live_on_postgres(project: Project, look: Callable[[str, Gateway], None]) -> Postgres:
    """Ends in a crash during an outage, with something of each kind in the spool."""
    database = Postgres(project)
    mock = configure(project, database)
    gateway, worker = live(project, mock)
    look("up", gateway)
    held = gateway.send("POST /v1/responses", {"model": "hosted", "input": "wait"})
    mock.wait_until_holding(2)
    database.stop()
    mock.gate.set()
    assert held.getresponse().status == 200
    gateway.ask("POST /v1/chat/completions", chat("chat", temperature=0, metadata={"team": "b"})).json()
    worker.kill()
    gateway.find("decisions", action="lost")
    # Its row is committed after the decision.
    gateway.ask("POST /v1/chat/completions", chat("hosted")).json()
    wait_for("the spool", lambda: gateway.get("/admin/status")["ledger"]["waiting_requests"] == 4)
    look("away", gateway)
    gateway.kill()
    return database


def waiting_batches(project: Project) -> list[Any]:
    """What an outage left on disk. The release's spool and the journal hold the same JSON."""
    segments = project.folder.glob("gateway/*.journal/*.segment")
    texts = [line.partition(b" ")[2] for path in segments for line in path.read_bytes().split(b"\n") if line]
    for path in project.folder.glob("gateway/*.spool"):
        with closing(sqlite3.connect(path)) as spool:
            texts += [text for (text,) in spool.execute("SELECT lot FROM lots")]
    return [json.loads(text) for text in texts]


def dump(path: Path) -> str:
    def readable(blob: re.Match[str]) -> str:
        return "CAST('{}' AS BLOB)".format(bytes.fromhex(blob[1]).decode().replace("'", "''"))

    with closing(sqlite3.connect(path)) as database:
        text = "\n".join(database.iterdump()) + "\n"
    # A lot's times must be in plain text to be moved.
    return re.sub("X'(7B227365656E22[0-9A-F]+)'", readable, text)


def record(kind: str) -> None:
    folder = STORED / kind
    folder.mkdir(parents=True, exist_ok=True)
    with Project() as project:
        if kind == "sqlite":
            gateway, _ = live(project, configure(project, None))
            gateway.kill()
            (folder / "ledger.sql").write_text(dump(project.folder / "gateway" / "aloft.db"))
        else:
            database = live_on_postgres(project, lambda *_: None)
            database.start()
            # Or each test would wait for the dead gateway's lease to run out.
            database.execute("UPDATE lease SET holder = NULL, url = NULL")
            text = database.run("pg_dump", "--no-owner", database.url)
            (folder / "ledger.sql").write_text(re.sub(r"^(--.*|\\(un)?restrict .*|)\n", "", text, flags=re.M))
            (folder / "spool.sql").write_text(dump(next(project.folder.glob("gateway/*.spool"))))
        known = json.loads((project.folder / "known.json").read_text())
    time.sleep(1)
    known["until"] = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    (folder / "known.json").write_text(json.dumps(known, indent=1) + "\n")
    lines = (f"{json.dumps(name)}: {json.dumps(report)}" for name, report in reopen(kind)[1].items())
    (folder / "reports.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def moved(text: str, days: int) -> str:
    """Moves dates, times in microseconds, and JSON's times in seconds."""
    text = re.sub(r"\b\d{4}-\d\d-\d\d", lambda day: str(date.fromisoformat(day[0]) + timedelta(days)), text)
    text = re.sub(r"\b1\d{15}\b", lambda micros: str(int(micros[0]) + days * DAY * 10**6), text)
    return re.sub(r'(_at\\*": ?)(\d{10})\b', lambda field: field[1] + str(int(field[2]) + days * DAY), text)


def reopen(kind: str) -> tuple[Callable[[str], str], dict[str, Any]]:
    """Returns a reader of the recorded files, with their times moved, and what the program makes of them now."""
    until = datetime.fromisoformat(json.loads((STORED / kind / "known.json").read_text())["until"])
    days = int((time.time() - until.timestamp()) // DAY)

    def read(name: str) -> str:
        return moved((STORED / kind / name).read_text(), days)

    known = json.loads(read("known.json"))
    with Project() as project:
        (project.folder / "gateway").mkdir()
        database = Postgres(project) if kind == "postgres" else None
        if database:
            database.execute(read("ledger.sql"))
        file, script = (f"{known['machine']['deployment']}.spool", "spool") if database else ("aloft.db", "ledger")
        with closing(sqlite3.connect(project.folder / "gateway" / file)) as restored:
            restored.executescript(read(f"{script}.sql"))
        project.write(f"{known['machine']['instance']}.machine", json.dumps(known["machine"]))
        return read, report(project, database, known)


def report(project: Project, database: Postgres | None, known: dict[str, Any]) -> dict[str, Any]:
    mock = configure(project, database)
    until = datetime.fromisoformat(known["until"])
    since = until.replace(minute=0, second=0) - timedelta(hours=1)
    reports: dict[str, Any] = {"keys": project.json("keys list")}
    # What is spent, and which overrides count, depends on the month.
    reports["overrides"] = {workload["name"]: workload["overrides"] for workload in project.json("budget")["workloads"]}
    for by in ("workload,owner,model,pool,tier,day", "tag"):
        # Whole hours come from the sums, and the rest of a period from the requests' own rows.
        for source, end in [("rows", until), ("sums", since + timedelta(hours=3))]:
            cost = project.json(f"cost --by {by} --since {since:%FT%TZ} --until {end:%FT%TZ}")
            reports[f"cost by {by}, from {source}"] = cost if source == "rows" else cost["rows"]
    (rented,) = project.json("audit")["machines"]
    reports["audit"] = {key: rented[key] for key in ("id", "pool", "tier", "instance", "hourly_usd", "started_at")}

    gateway = Gateway(project)
    gateway.key = known["revoked_key"]
    reports["a revoked key"] = gateway.ask("GET /v1/models").status
    gateway.key = known["key"]
    reports["adopted"] = gateway.find("decisions", action="adopt")["subject"]
    history = gateway.get(f"/admin/history?since={since:%FT%TZ}&until={until:%FT%TZ}")
    reports["decisions"] = history["decisions"]
    reports["requests in the history"] = sum(point["requests"] for point in history["points"])
    if database:
        before = f"< {int(until.timestamp())}000000"
        reports["requests"] = database.rows(f"SELECT * FROM requests WHERE ended_at {before} ORDER BY ended_at, leg")
        reports["machines"] = database.rows(
            "SELECT id, pool, tier, hourly_nano_usd, started_at FROM machines ORDER BY id"
        )
        reports["the lease's term goes on"] = gateway.get("/health")["term"] > 1

    def is_old(entry: Any) -> bool:
        return bool(entry["created_at"] < until.timestamp())

    reports["files"] = list(filter(is_old, gateway.get("/v1/files")["data"]))
    contents = (gateway.ask(f"GET /v1/files/{file['id']}/content").text for file in reports["files"])
    reports["files' digests"] = [hashlib.sha256(text.encode()).hexdigest() for text in contents]
    reports["batches"] = [batch for batch in gateway.get("/v1/batches")["data"] if batch["id"] != known["half_done"]]
    # With a spool, the line that was in flight has its answer there, and the upstream holds back any other.
    if not database:
        mock.gate.set()
    batch = gateway.find("data", "/v1/batches", id=known["half_done"], status="completed")
    lines = gateway.ask(f"GET /v1/files/{batch['output_file_id']}/content").text.splitlines()
    answers = [(line["custom_id"], line["response"]["body"]["choices"]) for line in map(json.loads, lines)]
    reports["the batch that was half done"] = [batch["request_counts"], batch["usage"], answers]

    mock.gate.set()
    stored = "".join(path.read_text() for path in (STORED / ("postgres" if database else "sqlite")).glob("*.sql"))
    for response in sorted(set(re.findall(r"resp_[0-9a-f]+", stored))):
        reports[response] = [gateway.get(f"/v1/responses/{response}{part}") for part in ("", "/input_items")]
        gateway.ask(
            "POST /v1/responses", {"model": "hosted", "input": "Go on", "previous_response_id": response}
        ).json()
        reports[f"{response}, continued"] = json.loads(mock.bodies("/v1/chat/completions")[-1])["messages"]

    for pool, token in [("cloud", "launch_token"), ("rack", "pool_token")]:
        project.worker(pool, known[token], "worker", "--join", gateway.url, "--pool", pool)
        gateway.find("workers", pool=pool, state="ready")
    reports["launches"] = project.calls("launch")
    result: dict[str, Any] = json.loads(json.dumps(reports))
    return result


def record_profile() -> None:
    with Project() as project:
        pool = '[pools.local]\ndevice = "cpu"\nthreads = 1\n'
        project.write("models.toml", pool + '[models.chat]\nsource = "tiny"\nbatch_sequences = 4')
        options = "--input-tokens 8 --output-tokens 8 --duration 200ms --first-token 1us"
        project.run(f"loadtest --url {Gateway(project).url} --sweep {options}", code=1)
        (STORED / "profile.toml").write_text((project.folder / "profile.toml").read_text())
    (STORED / "profile.json").write_text(json.dumps(simulate_profile(), indent=1) + "\n")


def simulate_profile() -> Any:
    """On a lone worker with time to spare, so that the figures come from the profile and not from the policy."""
    with Project() as project:
        project.write("profile.toml", (STORED / "profile.toml").read_text())
        project.write("trace.csv", "time,input tokens,output tokens\n0,900,50\n10,20,200\n20,300,10\n")
        project.write("lone.toml", "")
        figures = project.json("simulate lone.toml --profile profile.toml --trace trace.csv --policy static")
    times = figures["policies"]["static"]["traffic"]
    return {name: times[name]["mean"] for name in ("first_token_ms", "per_token_ms", "latency_ms")}
