"""Opens the ledger that a user names, and follows its lists of ids."""

import functools
import logging
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from blockmark import BlockmarkError, Keyring, LedgerError

if TYPE_CHECKING:
    from blockmark import Ledger

_log = logging.getLogger(__name__)


@functools.cache
def open_ledger(location: str, **settings: Any) -> Ledger:
    """A process has one for each location."""
    from blockmark import Ledger

    return Ledger(location, **settings)


class LedgerLists:
    """Holds the lists as they were last read. A ledger that is down changes nothing."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.lists: dict[str, NDArray[Any]] = {}
        self.is_up = False
        """Whether the ledger answered the last call of `version`."""
        self._version: object = None
        self._failed_reads = 0

    def read(self, keyring: Keyring) -> None:
        try:
            self.lists = open_ledger(self.location).lists(keyring)
        except LedgerError as error:
            self._failed_reads += 1
            _log.warning("%s; detecting without its latest ids", error)

    def version(self) -> object:
        """Returns a value that changes whenever the lists should be read again."""
        try:
            self._version, self.is_up = (open_ledger(self.location).listings(), self._failed_reads), True
        except BlockmarkError:
            self.is_up = False
        return self._version
