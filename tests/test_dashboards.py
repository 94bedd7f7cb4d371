"""The shipped rules, routing and dashboard, against a real Prometheus and Alertmanager."""

import contextlib
import http.server
import json
import math
import re
import subprocess
import threading
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from dev.deployment import Api
from dev.local_kafka import free_port, wait_until
from tests.conftest import human_text, marked_text, require

DASHBOARDS = Path(__file__).parent.parent / "dashboards"
TOKEN = "a-long-enough-token"


def load(name):
    return yaml.safe_load((DASHBOARDS / name).read_text())


def test_every_alert_is_tested_for_silence_and_firing_and_has_a_remedy():
    require("promtool", "amtool")
    subprocess.run(["promtool", "test", "rules", DASHBOARDS / "rules_test.yml"], check=True)
    subprocess.run(["promtool", "check", "config", "--syntax-only", DASHBOARDS / "prometheus.yml"], check=True)
    subprocess.run(["amtool", "check-config", DASHBOARDS / "alertmanager.yml"], check=True)
    alerts = {rule["alert"] for rule in load("rules.yml")["groups"][0]["rules"] if "alert" in rule}
    cases = [case for test in load("rules_test.yml")["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == alerts
    assert {case["alertname"] for case in cases if not case["exp_alerts"]} == alerts
    assert set(re.findall(r"(?m)^## (\w+)", (DASHBOARDS / "RUNBOOK.md").read_text())) == alerts


@pytest.fixture
def webhook():
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}", received
        server.shutdown()


def start_monitoring(deployment, targets, webhook_address):
    """The shipped files, with only their addresses and intervals changed. Returns a query function."""
    folder, prometheus, alertmanager = deployment.folder, f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    routing = (DASHBOARDS / "alertmanager.yml").read_text().replace("127.0.0.1:5001", webhook_address)
    (folder / "alertmanager.yml").write_text(routing)
    config = load("prometheus.yml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DASHBOARDS / name) for name in config["rule_files"]]
    config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] = [alertmanager]
    for job in config["scrape_configs"]:
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [targets[job["job_name"]].host]}]
        job["authorization"]["credentials_file"] = str(folder / "token")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    for program, name, address, options in (
        ("prometheus-alertmanager", "alertmanager", alertmanager, ["--cluster.listen-address=", "--storage.path"]),
        ("prometheus", "prometheus", prometheus, ["--storage.tsdb.path"]),
    ):
        files = [f"--config.file={folder / name}.yml", f"--web.listen-address={address}"]
        deployment.start([program, *files, *options, folder / f"{name}-data"])

    def query(expression):
        url = f"http://{prometheus}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with contextlib.suppress(OSError), urllib.request.urlopen(url) as response:
            values = [float(series["value"][1]) for series in json.load(response)["data"]["result"]]
            return [value for value in values if math.isfinite(value)]
        return []

    return query


def test_a_wave_of_marked_posts_reaches_the_webhook_and_every_panel_has_data(deployment, webhook, key):
    require("prometheus", "prometheus-alertmanager")
    (deployment.folder / "token").write_text(TOKEN + "\n")
    secured = ["--token-file", deployment.folder / "token", "--ledger", deployment.folder / "ledger.sqlite"]
    processor = deployment.create_topics().processor("--port", 0, "--decoy-share", 1, *secured)
    model = ["--model", "distilbert/distilgpt2", "--min-tokens", 130, "--max-tokens", 130, "--seed", 1]
    worker = deployment.worker(*model, "--metrics-port", 0, *secured)
    targets = {"blockmark-processor": Api(processor, TOKEN).ready(), "blockmark-worker": Api(worker, TOKEN)}
    api, (address, received) = targets["blockmark-processor"], webhook
    query = start_monitoring(deployment, targets, address)
    wait_until(lambda: query("up") == [1, 1], "the first scrapes")

    deployment.produce([("p", {"id": "p", "prompt": "The news today"})], deployment.broker.topic("prompts"))
    deployment.produce([(None, b"not json")])
    api.post([{"text": text} for text in [*map(human_text, range(50)), "short", *[marked_text(key, 1)] * 100]])
    wait_until(lambda: query("sum(blockmark_alerts_total)") == [101], "the copies and the worker's text")
    wait_until(lambda: query('blockmark_self_checks_total{outcome="verified"}') == [1], "the worker's self-check")
    wait_until(lambda: any(query("blockmark:distinct_marked_texts:increase5m")), "the rules")
    assert query("ALERTS") == []

    api.post([{"text": marked_text(key, number % 64, seed=number)} for number in range(100)])
    path, message = wait_until(lambda: received, "the webhook")[0]
    assert (path, message["status"], message["commonLabels"]["alertname"]) == (
        "/moderators",
        "firing",
        "BlockmarkMarkedSurge",
    )

    for panel in json.loads((DASHBOARDS / "grafana/dashboards/blockmark.json").read_text())["panels"]:
        for target in panel["targets"]:
            # Grafana would otherwise sort the buckets' counts into buckets of its own.
            assert target.get("format") != "heatmap" or panel["options"]["calculate"] is False
            assert query(target["expr"]), panel["title"]
    # promtool's tests make up their series, so only this shows that the rules name real metrics.
    # tests/engines reads vLLM's.
    for name in set(re.findall(r"\bblockmark_(?!vllm)\w+", (DASHBOARDS / "rules.yml").read_text())):
        assert query(name), name
