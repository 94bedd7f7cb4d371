"""A real single-node Apache Kafka on loopback, in KRaft mode. `make kafka` runs it until interrupted."""

import argparse
import base64
import contextlib
import signal
import socket
import subprocess
import time
import uuid
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parent.parent
JARS = ROOT / ".cache" / "kafka" / "jars"
JAVA = ["java", "-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, what, seconds=90):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.1)
    return value


@FileLock(f"{JARS}.lock")
def fetch_jars():
    done = JARS / ".resolved"
    pom = Path(__file__).with_name("kafka-pom.xml")
    if not done.exists() or done.read_text() != pom.read_text():
        for old in JARS.glob("*.jar"):
            old.unlink()
        goal = ["dependency:copy-dependencies", f"-DoutputDirectory={JARS}"]
        subprocess.run(["mvn", "--quiet", "--batch-mode", "--file", pom, *goal], check=True)
        done.write_text(pom.read_text())


def compile_policy(folder):
    """Compiles ManagedPolicy.java into the folder of a broker, and returns the setting that turns it on."""
    fetch_jars()
    source = Path(__file__).with_name("ManagedPolicy.java")
    options = ["--release", "17", "-proc:none", "-cp", f"{JARS}/*", "-d", Path(folder) / "classes"]
    subprocess.run(["javac", "-J-XX:TieredStopAtLevel=1", *options, source], check=True)
    return {"create.topic.policy.class.name": source.stem}


class LocalKafka(contextlib.AbstractContextManager):
    """`listeners` maps more security protocols to ports. `users` get SCRAM-SHA-512 passwords."""

    def __init__(self, folder, port=None, *, listeners=None, users=None, settings=None):
        self.folder, self.process = Path(folder), None
        self._java = [*JAVA, "-cp", f"{JARS}/*:{self.folder / 'classes'}"]
        ports = {"PLAINTEXT": port or free_port(), **(listeners or {})}
        self.address = f"127.0.0.1:{ports['PLAINTEXT']}"
        advertised = ",".join(f"{name}://127.0.0.1:{number}" for name, number in ports.items())
        controller = f"127.0.0.1:{free_port()}"
        properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{advertised},CONTROLLER://{controller}",
            "advertised.listeners": advertised,
            "listener.security.protocol.map": ",".join(["CONTROLLER:PLAINTEXT", *(f"{n}:{n}" for n in ports)]),
            "log.dirs": self.folder / "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "log.cleaner.backoff.ms": 1000,
            "group.initial.rebalance.delay.ms": 0,
            # A restarted broker can register only once its old session has expired.
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
            **(settings or {}),
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        self.config = self.folder / "server.properties"
        self.config.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        fetch_jars()
        if not (self.folder / "data" / "meta.properties").exists():
            cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            scram = [f"--add-scram=SCRAM-SHA-512=[name={n},password={p}]" for n, p in (users or {}).items()]
            arguments = ["format", f"--cluster-id={cluster}", "--config", self.config, *scram]
            subprocess.run([*self._java, "kafka.tools.StorageTool", *arguments], check=True, capture_output=True)

    def start(self):
        log = self.folder / "broker.log"
        with log.open("wb") as file:
            self.process = subprocess.Popen([*self._java, "kafka.Kafka", self.config], stdout=file, stderr=file)
        wait_until(lambda: b"Kafka Server started" in log.read_bytes() or self.process.poll() is not None, "Kafka")
        if self.process.poll() is not None:
            raise RuntimeError(f"Kafka did not start:\n{log.read_text()[-3000:]}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        try:
            self.start()
        except TimeoutError:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=9092)
    parser.add_argument("--folder", default=ROOT / ".cache" / "kafka" / "local")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), LocalKafka(options.folder, options.port) as kafka:
        print(f"Kafka is listening on {kafka.address}, with its data in {kafka.folder}. Ctrl-C stops it.", flush=True)
        kafka.process.wait()


if __name__ == "__main__":
    main()
