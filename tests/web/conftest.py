import itertools

import pytest

from dev.deployment import BLOCKMARK, Api, Service


@pytest.fixture
def serve(keyring, tmp_path):
    """Starts `blockmark serve` with no broker. Every start of one test shares its state."""
    keyring.save(tmp_path / "keys.json")
    services, numbers = [], itertools.count()

    def start(*options, token=None):
        command = [BLOCKMARK, "serve", "--keys", tmp_path / "keys.json", "--state", tmp_path / "state", "--port", 0]
        env = {"BLOCKMARK_TOKEN": token} if token else {}
        services.append(Service([*command, *options], tmp_path / f"{next(numbers)}.log", env))
        return Api(services[-1], token)

    yield start
    for service in services:
        service.kill()
