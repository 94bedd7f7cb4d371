"""Hands tokens to kafka-python and aiokafka, each of which insists on a base class of its own."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from kafka.errors import KafkaConnectionError
from kafka.net.sasl.oauth import AbstractTokenProvider

from blockmark_stream.broker.tokens import TokenError


def provider_for(client: Any, token: Callable[[], str], extensions: Mapping[str, str]) -> object:
    """Returns the `sasl_oauth_token_provider` for a class of either library."""
    if any(base.__module__.startswith("aiokafka.") for base in client.__mro__):
        from aiokafka.abc import AbstractTokenProvider as AsyncTokenProvider

        AsyncTokenProvider.register(_AsyncProvider)
        return _AsyncProvider(token, extensions)
    AbstractTokenProvider.register(_BlockingProvider)
    return _BlockingProvider(token, extensions)


class _Provider:
    """A missing token is raised as a failed connection, which the client tries again."""

    def __init__(self, token: Callable[[], str], extensions: Mapping[str, str]) -> None:
        self._token, self._extensions = token, extensions

    def extensions(self) -> Mapping[str, str]:
        return self._extensions


class _BlockingProvider(_Provider):
    def token(self) -> str:
        try:
            return self._token()
        except TokenError as error:
            raise KafkaConnectionError(str(error)) from None


class _AsyncProvider(_Provider):
    async def token(self) -> str:
        try:
            return await asyncio.to_thread(self._token)
        except TokenError as error:
            raise ConnectionError(str(error)) from None
