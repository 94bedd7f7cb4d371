"""Blockmark's own processes around a local Kafka, and the faults that they must survive."""

import contextlib
import http.client
import json
import os
import random
import re
import subprocess
import sys
import time
import urllib.parse
import uuid
from pathlib import Path

import confluent_kafka
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic
from prometheus_client.parser import text_string_to_metric_families

from blockmark_stream.broker.connection import Broker
from blockmark_stream.broker.reading import follow
from blockmark_stream.broker.topics import ensure_topics
from dev.local_kafka import wait_until

BLOCKMARK = str(Path(sys.executable).parent / "blockmark")


class Service:
    """A long-running command whose output goes to a file."""

    def __init__(self, command, log, env=None):
        self._log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=os.environ | (env or {})
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, words, count=1, seconds=90):
        what = f"{words!r} in {self._log}"
        wait_until(lambda: self.process.poll() is not None or self.log.count(words) >= count, what, seconds)
        if self.log.count(words) < count:
            raise RuntimeError(f"it ended with {self.process.returncode}:\n{self.log}")
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    close = kill

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


class Deployment(contextlib.ExitStack):
    """Topics and groups of its own, so that many can share one broker."""

    def __init__(self, kafka, keys, folder, partitions=4):
        super().__init__()
        self.kafka, self.keys, self.folder, self.partitions = kafka, keys, Path(folder), partitions
        self.prefix = f"run{uuid.uuid4().hex[:8]}"
        self.broker = Broker(kafka.address, self.prefix)
        self.options = ["--broker", kafka.address, "--prefix", self.prefix]

    def create_topics(self):
        kinds = ["events", "prompts", "authors", "updates", "alerts", "rejected"]
        ensure_topics(self.broker, kinds, partitions=self.partitions)
        return self

    def create_platform_topics(self, *names):
        """With the broker's own settings, as someone else would."""
        admin = AdminClient({"bootstrap.servers": self.kafka.address, "log_level": 0})
        for made in admin.create_topics([NewTopic(name, 3) for name in names]).values():
            made.result()

    def add_partitions(self, count, kinds=("events", "authors", "updates")):
        admin = AdminClient({"bootstrap.servers": self.kafka.address, "log_level": 0})
        for made in admin.create_partitions([NewPartitions(self.broker.topic(kind), count) for kind in kinds]).values():
            made.result()

    def start(self, command, env=None):
        service = Service(command, self.folder / f"{uuid.uuid4().hex[:8]}.log", env)
        self.callback(service.kill)
        return service

    def _blockmark(self, name, options, env):
        common = [*self.options, "--keys", self.keys, "--partitions", self.partitions]
        return self.start([BLOCKMARK, name, *common, "--group", f"{self.prefix}-{name}", *options], env)

    def processor(self, *options, env=None):
        return self._blockmark("serve", ["--state", self.folder / "state", *options], env)

    def worker(self, *options, env=None):
        return self._blockmark("worker", options, env)

    def client(self, **settings):
        """Another library's producer, as users' own programs would use."""
        return confluent_kafka.Producer({"bootstrap.servers": self.kafka.address, "log_level": 0, **settings})

    def produce(self, records, topic=None, **settings):
        """Sends (key, value) pairs. A value that is not bytes or None is sent as JSON."""
        client = self.client(**settings)
        for key, value in records:
            data = value if isinstance(value, bytes | None) else json.dumps(value).encode()
            client.produce(topic or self.broker.topic("events"), data, key)
        if client.flush(60):
            raise TimeoutError("the broker did not take the records")

    def raw(self, topic):
        return [record for records in follow(self.broker, topic, to_end=True) for record in records]

    def read(self, kind):
        return [json.loads(record.value) for record in self.raw(self.broker.topic(kind))]

    def finals(self, count, seconds=90):
        """The final updates by id, once there are this many. Of several revisions, the highest."""

        def enough():
            updates = sorted(
                (u for u in self.read("updates") if u.get("final") and "id" in u), key=lambda u: u["revision"]
            )
            found = {update["id"]: update for update in updates}
            return found if len(found) >= count else None

        return wait_until(enough, f"{count} final results", seconds)

    def detect(self, events):
        """Every update that `blockmark detect` makes of these events."""
        lines = "".join(json.dumps(event) + "\n" for event in events).encode()
        command = [BLOCKMARK, "detect", "--keys", self.keys, "--updates", "--format", "jsonl", "-"]
        return list(map(json.loads, subprocess.run(command, input=lines, capture_output=True).stdout.splitlines()))


def interleaved(streams, rng, open_at_once=40):
    """Merges lists of events at random, keeping each one's order."""
    waiting, active = [list(reversed(events)) for events in reversed(streams)], []
    while waiting or active:
        while waiting and len(active) < open_at_once:
            active.append(waiting.pop())
        chosen = rng.randrange(len(active))
        yield active[chosen].pop()
        if not active[chosen]:
            del active[chosen]


class FaultRun:
    """Sends events steadily, so that every fault strikes with streams open and records in flight."""

    def __init__(self, deployment, events, parts, seed=0):
        self.deployment, self.events, self.rng = deployment, events, random.Random(seed)
        size = -(-len(events) // parts)
        self._parts = (events[at : at + size] for at in range(0, len(events), size))
        self._client = deployment.client(
            **{"enable.idempotence": True, "partitioner": "murmur2_random", "topic.metadata.refresh.interval.ms": 500}
        )

    def send_part(self, fault=lambda: None, seconds=1.6):
        """Sends the next part over a few checkpoints' time, with the fault at a random point."""
        part = next(self._parts, [])
        strike = self.rng.randrange(len(part) or 1)
        for number, event in enumerate(part):
            key = event["id"] if "seq" in event else None
            self._client.produce(self.deployment.broker.topic("events"), json.dumps(event), key)
            if number == strike:
                fault()
            time.sleep(seconds / len(part))

    def finish(self):
        for _ in range(len(self.events)):
            self.send_part(seconds=0)
        if self._client.flush(90):
            raise TimeoutError("the broker did not take the events")
        return compare_with_detect(self.deployment, self.events)


def _settled(updates):
    """By what tells them apart, without what depends on how quickly a ledger has answered."""
    found = {}
    for update in updates:
        if "id" in update and not (update["receipt"] == "pending" and update["final"]):
            timing = ["update_id", "update_seq", "follow_up"] if update["receipt"] else []
            timing += ["account"] * (update["receipt"] == "pending")
            own = {name: value for name, value in update.items() if name not in timing}
            found[json.dumps(own)] = own
    return found


def _alerted(records):
    """The posts and the authors among some updates or alerts that are flagged."""
    flagged = (record for record in records if record["verdict"] == "watermarked")
    return {(record.get("id"), record.get("author"), record["revision"]) for record in flagged}


def _posts_by_author(updates):
    counts = {}
    for update in updates:
        if "id" not in update:
            counts[update["author"]] = max(update["posts"], counts.get(update["author"], 0))
    return counts


def compare_with_detect(deployment, events):
    """Counts of what was compared, and of each way in which the topics differ from `detect`.

    An author's posts may be pooled in another order, so a pool is compared by its count and its alert.
    """
    detected = deployment.detect(events)
    expected, flagged, pools = _settled(detected), _alerted(detected), _posts_by_author(detected)

    def complete():
        updates = deployment.read("updates")
        has_all = _settled(updates).keys() >= expected.keys() and _posts_by_author(updates) == pools
        return has_all and _alerted(deployment.read("alerts")) >= flagged

    with contextlib.suppress(TimeoutError):
        wait_until(complete, "every update", 120)
    updates, alerts = deployment.read("updates"), {alert.pop("alert_id"): alert for alert in deployment.read("alerts")}
    found, pooled = _settled(updates), _posts_by_author(updates)
    repeats = len(updates) - len({update["update_id"] for update in updates})
    counts = {"updates": len(expected), "authors": len(pools), "alerts": len(flagged), "repeated updates": repeats}
    return counts, {
        "missing updates": len(expected.keys() - found.keys()),
        "wrong updates": len((found.keys() | _settled(alerts.values()).keys()) - expected.keys()),
        "miscounted pools": sum(pooled.get(author) != pools.get(author) for author in pooled.keys() | pools.keys()),
        "missing alerts": len(flagged - _alerted(alerts.values())),
        "extra alerts": len(alerts) - len(flagged & _alerted(alerts.values())),
        "rejections": len(deployment.read("rejected")),
    }


class Api:
    """A client of the HTTP service that a `Service` has started."""

    def __init__(self, service, token=None):
        self.service = service.wait_for("listening on")
        self.address = re.search(r"listening on (\S+)", service.log)[1]
        self.host = self.address.removeprefix("http://")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def call(self, method, path, body=None, headers=None):
        """The status, and the body: decoded if it is JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection(self.host, timeout=60)) as connection:
            connection.request(method, path, data, self._headers | (headers or {}))
            response = connection.getresponse()
            answer = response.read().decode()
        return response.status, json.loads(answer) if "json" in response.getheader("Content-Type", "") else answer

    def post(self, events):
        return self.call("POST", "/v1/events", events)[1]

    def stream(self, name):
        status, body = self.call("GET", f"/v1/streams/{urllib.parse.quote(name, safe='')}")
        return body if status == 200 else None

    def ready(self):
        wait_until(lambda: self.call("GET", "/readyz")[0] == 200, "readiness")
        return self

    def metric(self, name, **labels):
        """The sum of the samples with these labels."""
        families = text_string_to_metric_families(self.call("GET", "/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"blockmark_{name}" and s.labels.items() >= labels.items())
