import base64
import json
import sqlite3
import sys
import time
from contextlib import closing, contextmanager

import boto3
import pytest
from botocore.validate import validate_parameters
from conftest import (
    CHAT,
    ROOT,
    ask,
    decided,
    free_port,
    is_listening,
    listening,
    ready_workers,
    report,
    run,
    running,
    serving,
    wait_until,
)
from fake_ec2 import KEYS, MODEL, Ec2

EXAMPLES = ROOT / "deploy" / "ec2"
POLICY = json.loads((EXAMPLES / "policy.json").read_text())
SPOT = 'tier = "spot"\nhourly_usd = 0.9'
# It runs this build in place of the image, and passes on the join token only if `-e` names it.
STAND_IN_DOCKER = """#!/bin/bash
[ "$1" = login ] && { cat >>"$0.log"; exit; }
echo "$*" >>"$0.log"
kept=()
while [ "$1" != worker ]; do
    [ "$1" = -e ] && [ -n "${!2}" ] && kept+=("$2=${!2}")
    shift
done
unset ALOFT_JOIN_TOKEN
exec env "${kept[@]}" aloft "$@"
"""


@pytest.fixture(autouse=True)
def credentials(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEYS.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEYS.secret_key)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def configure(folder, url, pool, settings):
    (folder / "models.toml").write_text(
        f'{CHAT}[pools.gpu]\nprovider = "ec2"\nthreads = 1\nmemory = "1 GiB"\n'
        f'max_machines = 2\nmax_lifetime = "1h"\n{pool}\n'
        f'[pools.gpu.ec2]\nregion = "us-east-1"\nendpoint = "{url}"\nmetadata_url = "{url}"\n{settings}'
    )


def rates(folder):
    """The hourly price of each stretch of time that was billed, in order."""
    with closing(sqlite3.connect(folder / ".aloft" / "aloft.db")) as ledger:
        rows = ledger.execute("SELECT hourly_nano_usd FROM machines WHERE seen_at > started_at ORDER BY started_at")
        return [rate / 1e9 for (rate,) in rows]


@pytest.fixture
def cloud(tmp_path):
    cloud, address = Ec2(tmp_path), f"127.0.0.1:{free_port()}"

    @contextmanager
    def gateway(pool=SPOT, settings='instance_types = ["big"]'):
        configure(tmp_path, url, pool, f'image = "ami-1"\ntimeout = "1s"\n{settings}')
        with serving(tmp_path, listen=address) as base_url:
            yield base_url

    cloud.gateway = gateway
    with listening(cloud.handler()) as url:
        cloud.url = url
        yield cloud
    for machine in cloud.machines:
        machine.end()
    allowed = {action for statement in POLICY["Statement"] for action in statement["Action"]}
    assert {f"ec2:{call['Action']}" for call in cloud.calls} <= allowed


def test_spot_is_the_cheapest_that_can_be_had_and_is_billed_at_its_price_as_that_changes(cloud, tmp_path):
    cloud.prices = {
        ("big", "us-east-1a"): 0.5,
        ("big", "us-east-1b"): 0.3,
        ("big", "us-east-1c"): 0.1,
        ("small", "us-east-1a"): 0.2,
        ("small", "us-east-1b"): 0.6,
    }
    cloud.sold_out = {("small", "us-east-1a"), ("big", "us-east-1b")}
    settings = 'instance_types = ["big", "small"]\nsubnets = ["subnet-a", "subnet-b"]'
    with cloud.gateway(settings=settings) as base_url:
        ask(base_url)
        tried = [(call["InstanceType"], call["SubnetId"]) for call in cloud.launches()]
        assert tried == [("small", "subnet-a"), ("big", "subnet-b"), ("big", "subnet-a")]
        assert cloud.launches()[0]["InstanceMarketOptions.SpotOptions.MaxPrice"] == "0.9"
        assert ready_workers(tmp_path)[0]["hourly_usd"] == 0.5 and rates(tmp_path) == [0.5]

    cloud.prices["big", "us-east-1a"] = 0.7
    with cloud.gateway(settings=settings) as base_url:
        ask(base_url)
        wait_until(lambda: rates(tmp_path) == [0.5, 0.7])
        assert [(worker["instance"], worker["hourly_usd"]) for worker in ready_workers(tmp_path)] == [("i-1", 0.7)]
        assert len(cloud.launches()) == 3


@pytest.mark.parametrize(
    "price, sold_out, words",
    [(0.95, set(), "over the ceiling of $0.90"), (0.5, {("big", "us-east-1a")}, "InsufficientInstanceCapacity")],
)
def test_spot_that_is_too_dear_or_sold_out_is_explained_and_costs_nothing(cloud, tmp_path, price, sold_out, words):
    cloud.prices, cloud.sold_out = {("big", "us-east-1a"): price}, sold_out
    with cloud.gateway():
        assert words in wait_until(lambda: decided(tmp_path, "end"))[0]
        assert not cloud.machines and report(tmp_path, "cost")["billed_nano_usd"] == 0


def test_a_launch_that_is_throttled_and_then_times_out_is_repeated_exactly(cloud, tmp_path):
    cloud.throttled_calls, cloud.silent_launches = 2, 1
    with cloud.gateway(
        "", 'instance_types = { big = 2.0, small = 1.5 }\nzones = ["us-east-1a", "us-east-1b"]'
    ) as base_url:
        ask(base_url)
        wait_until(lambda: rates(tmp_path) == [1.5])
    first, *others = cloud.launches()
    assert others == [first] * 3 and cloud.running() == ["i-1"] and "InstanceMarketOptions.MarketType" not in first


def test_a_launch_that_never_answers_is_found_and_ended(cloud, tmp_path):
    cloud.silent_launches = 5
    with cloud.gateway():
        assert "did not answer" in wait_until(lambda: decided(tmp_path, "end"))[0]
        wait_until(lambda: cloud.running() == ["i-2"])


def test_a_machine_that_reads_do_not_show_yet_is_neither_given_up_nor_forgotten(cloud, tmp_path):
    cloud.slow_reads = 3
    with cloud.gateway() as base_url:
        worker = ask(base_url)
        assert not decided(tmp_path, "end") and cloud.machines[0].unlisted_for >= 0
        cloud.slow_reads = 0
        run(tmp_path, "drain", worker)
        wait_until(lambda: [machine["instance"] for machine in report(tmp_path, "audit")["machines"]] == ["i-2"])
    assert cloud.running() == ["i-2"]


def test_the_notice_brings_a_successor_before_the_machine_goes(cloud, tmp_path):
    with cloud.gateway(settings='instance_types = ["big"]\nsetup = "echo it\'\'s >/dev/null"') as base_url:
        first = ask(base_url)
        assert cloud.shutdowns.read_text() == "-P +65\n"
        cloud.notices = 1
        wait_until(lambda: decided(tmp_path, "end"))
        # AWS waives the first hour only if it ends the instance itself.
        time.sleep(2)
        assert cloud.running() == ["i-1", "i-2"] and "now" not in cloud.shutdowns.read_text()
        cloud.machines[0].end()
        wait_until(lambda: [machine["instance"] for machine in report(tmp_path, "audit")["machines"]] == ["i-2"])
        actions = [
            (decision["action"], decision["subject"] == first) for decision in report(tmp_path, "status")["decisions"]
        ]
        assert actions.index(("drain", True)) < actions.index(("join", False)) < actions.index(("replace", True))
        assert "notice" in decided(tmp_path, "replace")[0] and ask(base_url, seed=1) != first
        with closing(sqlite3.connect(tmp_path / ".aloft" / "aloft.db")) as ledger:
            longest_bill = "SELECT MAX(seen_at - started_at) FROM machines"
            wait_until(lambda: ledger.execute(longest_bill).fetchone()[0] >= 60_000_000)


def test_a_zone_with_no_default_subnet_is_passed_over(cloud):
    cloud.prices, cloud.zones_without_subnet = {("big", "us-east-1e"): 0.1, ("big", "us-east-1a"): 0.5}, {"us-east-1e"}
    with cloud.gateway() as base_url:
        ask(base_url)
    assert [call["Placement.AvailabilityZone"] for call in cloud.launches()] == ["us-east-1e", "us-east-1a"]


def test_a_templates_network_interface_keeps_its_settings_and_gets_the_subnet(cloud):
    cloud.templates_have_interfaces = True
    with cloud.gateway(settings='instance_types = ["big"]\nlaunch_template = "t"\nsubnets = ["subnet-a"]') as base_url:
        ask(base_url)
    fields = ["SubnetId", "AssociatePublicIpAddress", "SecurityGroupId.2"]
    assert [cloud.machines[0].form[f"NetworkInterface.1.{field}"] for field in fields] == ["subnet-a", "true", "sg-2"]


def test_credentials_that_have_expired_are_read_again(cloud, tmp_path, monkeypatch):
    def save(token):
        keys = f"aws_access_key_id = {KEYS.access_key}\naws_secret_access_key = {KEYS.secret_key}"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}\naws_session_token = {token}\n")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    save("expired")
    with cloud.gateway() as base_url:
        assert "RequestExpired" in wait_until(lambda: report(tmp_path, "status")["pools"][0]["problem"])
        save("fresh")
        ask(base_url)


def test_a_machine_whose_setup_fails_powers_itself_off(cloud, tmp_path):
    with cloud.gateway(settings='instance_types = ["big"]\nsetup = "false"'):
        wait_until(lambda: cloud.shutdowns.exists() and cloud.shutdowns.read_text().startswith("-P +65\n-P now\n"))


def test_the_vllm_example_is_valid_and_its_script_brings_a_worker(cloud, tmp_path):
    template = {
        "LaunchTemplateName": "a",
        "LaunchTemplateData": json.loads((EXAMPLES / "launch-template.json").read_text()),
    }
    validate_parameters(template, MODEL.operation_model("CreateLaunchTemplate").input_shape)

    def change(changes):
        text = registry.read_text()
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new)
        registry.write_text(text)

    address, registry = f"127.0.0.1:{free_port()}", tmp_path / "models.toml"
    registry.write_text((EXAMPLES / "models.toml").read_text())
    change(
        {
            ".ec2]\n": f'.ec2]\nendpoint = "{cloud.url}"\nmetadata_url = "{cloud.url}"\n',
            "https://aloft.example.com": f"http://{address}",
            "Qwen/Qwen3-8B": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "16384": "2048",
        }
    )
    checked = run(tmp_path, "check")
    assert "on vllm" in checked and "is valid" in checked

    # aloft's own engine on the CPU takes the place of vLLM on a GPU.
    change({'engine = "vllm"\n': "", 'device = "cuda"': 'threads = 1\nmemory = "1 GiB"'})
    for name, script in [("docker", STAND_IN_DOCKER), ("aws", "#!/bin/sh\necho password\n")]:
        (cloud.path / name).write_text(script)
        (cloud.path / name).chmod(0o755)
    with serving(tmp_path, listen=address) as base_url:
        ask(base_url, run(tmp_path, "keys", "create", "default").strip())
    assert cloud.launches()[0]["LaunchTemplate.LaunchTemplateName"] == "aloft-vllm"
    password, command, *_ = (cloud.path / "docker.log").read_text().splitlines()
    assert (
        password == "password" and " 123456789012.dkr.ecr.us-east-1.amazonaws.com/aloft:0.1.0-vllm worker " in command
    )


def test_wrong_credentials_are_reported_and_launch_nothing(cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    with cloud.gateway():
        assert (
            "AuthFailure" in wait_until(lambda: report(tmp_path, "status")["pools"][0]["problem"]) and not cloud.calls
        )


@pytest.mark.parametrize("pool", [SPOT, "hourly_usd = 0.9"])
def test_moto_launches_lists_and_terminates(tmp_path, pool):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with running(sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)):
        wait_until(lambda: is_listening(port))
        ec2 = boto3.client("ec2", region_name="us-east-1", endpoint_url=url)
        image = ec2.describe_images()["Images"][0]["ImageId"]
        subnets = [subnet["SubnetId"] for subnet in ec2.describe_subnets()["Subnets"][:2]]
        stranger = ec2.run_instances(ImageId=image, MinCount=1, MaxCount=1)["Instances"][0]["InstanceId"]
        settings = (
            f'image = "{image}"\nsubnets = {subnets}\ninstance_types = ["g5.xlarge"]\ntags = {{ team = "a & <b>" }}'
        )
        configure(tmp_path, url, pool, settings)

        def describe(instance):
            return ec2.describe_instances(InstanceIds=[instance])["Reservations"][0]["Instances"][0]

        with serving(tmp_path):
            instance = wait_until(
                lambda: next((worker["instance"] for worker in report(tmp_path, "status")["workers"]), None)
            )
        made = describe(instance)
        assert made["SubnetId"] in subnets and made.get("InstanceLifecycle") == ("spot" if pool == SPOT else None)
        assert {"Key": "team", "Value": "a & <b>"} in made["Tags"]
        script = ec2.describe_instance_attribute(InstanceId=instance, Attribute="userData")["UserData"]["Value"]
        assert b"'worker' '--join'" in base64.b64decode(script)
        assert [machine["instance"] for machine in report(tmp_path, "audit")["machines"]] == [instance]

        with serving(tmp_path):
            run(tmp_path, "drain", instance)
            wait_until(
                lambda: instance not in [machine["instance"] for machine in report(tmp_path, "audit")["machines"]]
            )
        assert [describe(one)["State"]["Name"] for one in (instance, stranger)] == ["terminated", "running"]
