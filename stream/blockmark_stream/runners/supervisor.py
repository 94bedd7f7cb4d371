"""The life of a service's process: it stops on a signal, and after a failure starts again from stored state."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from blockmark import ConfigError
from blockmark_stream.broker.connection import BrokerError

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# A batch makes thousands of objects and no cycles.
_OBJECTS_BEFORE_COLLECTION = 50_000

_log = logging.getLogger(__name__)


class ChangedError(Exception):
    """Something has changed that a service takes in only when it starts."""


def supervise(serve: Callable[[asyncio.Event], Coroutine[Any, Any, None]], check: Callable[[], object]) -> NoReturn:
    """Runs `serve` until it returns. `check` raises BrokerError for as long as a restart is pointless.

    The process ends by `os._exit`, because Faust's consumer thread would keep a normal exit waiting.
    """
    loop, stop = asyncio.new_event_loop(), asyncio.Event()
    asyncio.set_event_loop(loop)
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    gc.freeze()  # or each collection walks through Numba's objects again
    gc.set_threshold(_OBJECTS_BEFORE_COLLECTION)
    try:
        try:
            loop.run_until_complete(serve(stop))
        except ConfigError:
            raise
        except Exception as error:
            if isinstance(error, ChangedError):
                _log.warning("restarting, since %s", error)
            else:
                _log.exception("restarting from the stored state")
            for number in _STOP_SIGNALS:
                signal.signal(number, lambda *_: os._exit(0))
            _restart(check)
    except ConfigError as error:
        _log.error("%s", error)
        os._exit(2)
    os._exit(0)


def _restart(check: Callable[[], object]) -> NoReturn:
    """Replaces this process. Recovering in place would be a second, less tested way to rebuild state."""
    while True:
        time.sleep(1)
        with contextlib.suppress(BrokerError):
            check()
            os.execv(sys.executable, sys.orig_argv)
        _log.error("waiting for the broker")
