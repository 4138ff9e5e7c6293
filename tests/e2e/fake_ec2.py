"""An EC2 on loopback that fails as the real one does, which moto cannot. A machine is its user data, run by bash.

botocore judges each request: its signature, and whether EC2's model has each of its fields.
"""

import base64
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl

import botocore.session
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

KEYS = Credentials("AKIDEXAMPLE", "not-a-real-secret")
MODEL = botocore.session.get_session().get_service_model("ec2")


class Refusal(Exception):
    """Its arguments are the status, the code and perhaps a message."""


@dataclass
class Machine:
    id: str
    form: dict
    process: subprocess.Popen
    unlisted_for: int
    is_terminated: bool = False

    def is_running(self):
        return not self.is_terminated and self.process.poll() is None

    def end(self):
        self.is_terminated = True
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def xml(self):
        prefix = "TagSpecification.1.Tag."
        keys = [name for name in self.form if name.startswith(prefix) and name.endswith("Key")]
        tags = [xml(key=self.form[key], value=self.form[key.replace("Key", "Value")]) for key in keys]
        lifecycle = xml(instanceLifecycle="spot") if "InstanceMarketOptions.MarketType" in self.form else ""
        return lifecycle + xml(
            instanceId=self.id,
            instanceType=self.form["InstanceType"],
            instanceState=xml(code=16, name="running"),
            placement=xml(availabilityZone=zone_of(self.form)),
            tagSet=items(tags),
        )


def xml(**fields):
    return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())


def items(entries):
    return "".join(xml(item=entry) for entry in entries)


def zone_of(form):
    subnet = form.get("SubnetId") or form.get("NetworkInterface.1.SubnetId", "a")
    return form.get("Placement.AvailabilityZone") or "us-east-1" + subnet[-1]


def check_field(shape, path):
    for part in path.split("."):
        if shape.type_name == "list":
            assert int(part) > 0
            shape = shape.member
        else:
            spelt = {
                (member.serialization.get("queryName") or member.serialization.get("name", name)).lower(): member
                for name, member in shape.members.items()
            }
            shape = spelt[part.lower()]


class Ec2:
    def __init__(self, folder: Path):
        self.machines: list[Machine] = []
        self.calls: list[dict] = []
        self.prices = {("big", "us-east-1a"): 0.5}
        self.sold_out: set[tuple[str, str]] = set()
        self.zones_without_subnet: set[str] = set()
        self.templates_have_interfaces = False
        self.throttled_calls = self.silent_launches = self.slow_reads = self.notices = 0
        self.shutdowns = folder / "shutdowns"
        # The machines' own `shutdown`, in place of this computer's.
        self.path = folder / "bin"
        self.path.mkdir()
        (self.path / "shutdown").write_text(f'#!/bin/sh\necho "$@" >>{self.shutdowns}\n')
        (self.path / "shutdown").chmod(0o755)
        (self.path / "aloft").symlink_to(os.environ["ALOFT_BINARY"])

    def launches(self):
        return [call for call in self.calls if call["Action"] == "RunInstances"]

    def running(self):
        return [machine.id for machine in self.machines if machine.is_running()]

    def call(self, form):
        self.calls.append(form)
        for name in form.keys() - {"Action", "Version"}:
            check_field(MODEL.operation_model(form["Action"]).input_shape, name)
        if self.throttled_calls > 0 and form["Action"] == "RunInstances":
            self.throttled_calls -= 1
            raise Refusal(503, "RequestLimitExceeded")
        return getattr(self, form["Action"])(form)

    def RunInstances(self, form):
        assert len(form["ClientToken"]) <= 64 and len(base64.b64decode(form["UserData"])) <= 16_384
        same = next((machine for machine in self.machines if machine.form["ClientToken"] == form["ClientToken"]), None)
        if same and same.form != form:
            raise Refusal(400, "IdempotentParameterMismatch")
        if (form["InstanceType"], zone_of(form)) in self.sold_out:
            raise Refusal(500, "InsufficientInstanceCapacity")
        if form.get("Placement.AvailabilityZone") in self.zones_without_subnet:
            raise Refusal(400, "InvalidInput", f"No default subnet for availability zone: '{zone_of(form)}'.")
        if self.templates_have_interfaces and form.keys() & {"SubnetId", "SecurityGroupId.1"}:
            words = "Network interfaces and an instance-level subnet ID may not be specified on the same request"
            raise Refusal(400, "InvalidParameterCombination", words)
        if not same:
            environment = os.environ | {"PATH": f"{self.path}:/usr/bin:/bin"}
            script = ["bash", "-c", base64.b64decode(form["UserData"])]
            process = subprocess.Popen(script, env=environment, start_new_session=True)
            self.machines.append(same := Machine(f"i-{len(self.machines) + 1}", form, process, self.slow_reads))
        if self.silent_launches > 0:
            self.silent_launches -= 1
            time.sleep(1.5)
        return xml(instancesSet=items([same.xml()]))

    def DescribeInstances(self, form):
        if "NextToken" not in form:
            for machine in self.machines:
                machine.unlisted_for -= 1
        listed = [machine for machine in self.machines if machine.is_running() and machine.unlisted_for < 0]
        return self.page(form, "reservationSet", [xml(instancesSet=items([machine.xml()])) for machine in listed])

    def DescribeSpotPriceHistory(self, form):
        entries = [
            xml(
                instanceType=kind, availabilityZone=zone, spotPrice=f"{price:.6f}", timestamp="2026-01-01T00:00:00.000Z"
            )
            for (kind, zone), price in self.prices.items()
        ]
        return self.page(form, "spotPriceHistorySet", entries)

    def DescribeSubnets(self, form):
        ids = [value for name, value in form.items() if name.startswith("SubnetId.")]
        return xml(subnetSet=items(xml(subnetId=one, availabilityZone=zone_of({"SubnetId": one})) for one in ids))

    def DescribeLaunchTemplateVersions(self, form):
        assert form["LaunchTemplateVersion.1"] == "$Default"
        groups = xml(groupId="sg-1") + xml(groupId="sg-2")
        interface = xml(associatePublicIpAddress="true", deviceIndex=0, groupSet=groups, subnetId="subnet-z")
        return xml(
            launchTemplateVersionSet=items([xml(launchTemplateData=xml(networkInterfaceSet=items([interface])))])
        )

    def TerminateInstances(self, form):
        known = [
            machine for machine in self.machines if machine.id == form["InstanceId.1"] and machine.unlisted_for < 0
        ]
        if not known:
            raise Refusal(400, "InvalidInstanceID.NotFound")
        known[0].end()
        return xml(instancesSet="")

    def page(self, form, name, entries):
        """The first page is empty, each other has one entry, and the last one's token is the empty string."""
        number = int(form.get("NextToken", 0))
        return xml(
            **{name: items(entries[number - 1 : number] if number else [])},
            nextToken=number + 1 if number < len(entries) else "",
        )

    def handler(self):
        cloud = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                try:
                    self.check_signature(body)
                    self.answer(200, xml(Answer=cloud.call(dict(parse_qsl(body.decode())))))
                except Refusal as refusal:
                    status, code, message, *_ = *refusal.args, "No."
                    self.answer(status, xml(Response=xml(Errors=xml(Error=xml(Code=code, Message=message)))))

            def do_PUT(self):
                assert self.path == "/latest/api/token" and self.headers["x-aws-ec2-metadata-token-ttl-seconds"]
                self.answer(200, "a-token")

            def do_GET(self):
                assert self.path == "/latest/meta-data/spot/instance-action"
                if self.headers["x-aws-ec2-metadata-token"] != "a-token":
                    return self.answer(401, "")
                is_due, cloud.notices = cloud.notices > 0, 0
                self.answer(200 if is_due else 404, '{"action": "terminate", "time": "2026-01-01T00:02:00Z"}')

            def check_signature(self, body):
                if self.headers["x-amz-security-token"] == "expired":
                    raise Refusal(400, "RequestExpired", "Request has expired.")
                signed = self.headers["authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
                url = f"http://{self.headers['host']}{self.path}"
                request = AWSRequest("POST", url, {name: self.headers[name] for name in signed}, body)
                request.context["timestamp"] = self.headers["x-amz-date"]
                signer = SigV4Auth(KEYS, "ec2", "us-east-1")
                signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
                if not self.headers["authorization"].endswith(signature):
                    raise Refusal(401, "AuthFailure")

            def answer(self, status, text):
                with suppress(OSError):
                    self.send_response(status)
                    self.send_header("content-length", len(text))
                    self.end_headers()
                    self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        return Handler
