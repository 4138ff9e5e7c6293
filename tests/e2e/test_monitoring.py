import json
import re
from http.server import BaseHTTPRequestHandler

import pytest
import requests
from conftest import CHAT, ROOT, ask, listening, output, serving, wait_until
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

MONITORING = ROOT / "deploy" / "monitoring"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_spans_follow_traceparent_to_the_collector_and_on_to_an_upstream(tmp_path):
    spans, forwarded = [], []

    class CollectorAndUpstream(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                assert b"France" not in body
                export = ExportTraceServiceRequest.FromString(body)
                spans.extend(span for one in export.resource_spans for scope in one.scope_spans for span in scope.spans)
            else:
                forwarded.append(self.headers["traceparent"])
            self.send_response(200 if self.path == "/v1/traces" else 400)
            self.end_headers()

    with listening(CollectorAndUpstream) as url:
        registry = f'{CHAT}[models.hosted]\nupstream = "{url}"\n[tracing]\notlp_url = "{url}"\nsample = 0'
        (tmp_path / "models.toml").write_text(registry + "\n[pools.local]\nhourly_usd = 1")
        with serving(tmp_path) as base_url:
            for unsampled in ["nonsense", f"00-{TRACE}-{PARENT}-00"]:
                ask(base_url, seed=len(unsampled), extra_headers={"traceparent": unsampled})
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
            ask(base_url, max_tokens=30, extra_headers=headers)
            requests.post(f"{base_url}/completions", json={"model": "hosted", "prompt": "Hi"}, headers=headers)
            wait_until(lambda: len(spans) >= 5)

    assert {span.trace_id.hex() for span in spans} == {TRACE} and TRACE in (tmp_path / "log").read_text()
    chat, relayed = [span for span in spans if span.parent_span_id.hex() == PARENT]
    assert [span.name for span in spans if span.parent_span_id == chat.span_id] == [
        "queue",
        "read prompt",
        "write answer",
    ]
    attributes = {attribute.key: attribute.value for attribute in chat.attributes}
    assert attributes["gen_ai.operation.name"].string_value == "chat"
    assert attributes["gen_ai.request.model"].string_value == "chat" and attributes["aloft.cost_usd"].double_value > 0
    assert forwarded == [f"00-{TRACE}-{relayed.span_id.hex()}-01"]


@pytest.mark.cluster
def test_promtool_accepts_the_metrics_and_every_query_names_real_ones(tmp_path):
    extras = "[pools.local]\nhourly_usd = 1\n[fleet]\nmax_hourly_usd = 2\n"
    extras += "[workloads.default]\nbudget = { usd = 1, per = 'day' }"
    (tmp_path / "models.toml").write_text(CHAT + extras)
    with serving(tmp_path) as base_url:
        ask(base_url)
        url = base_url.replace("/v1", "/metrics")
        metrics = wait_until(lambda: "aloft_idle_usd_total" in (text := requests.get(url).text) and text)
    output("promtool", "check", "metrics", input=metrics)

    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", target["expr"]) for panel in panels for target in panel.get("targets", [])]
    rules = [{"record": f"panel{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    output("promtool", "check", "rules", MONITORING / "alerts.yaml", tmp_path / "panels.yaml")
    named = set(re.findall(r"aloft_\w+", " ".join(queries) + (MONITORING / "alerts.yaml").read_text()))
    assert named - set(re.findall(r"^aloft_\w+", metrics, re.MULTILINE)) == set()


@pytest.mark.cluster
def test_the_alerts_fire_when_they_should():
    output("promtool", "test", "rules", "alerts.test.yaml", cwd=ROOT / "tests" / "e2e")
