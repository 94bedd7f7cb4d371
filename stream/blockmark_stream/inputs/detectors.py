"""Builds detectors from the files that a user names: keyrings, and lists of issued payloads."""

from collections.abc import Sequence
from pathlib import Path

from blockmark import ConfigError, Detector, Keyring
from blockmark.detector import Rule
from blockmark.issued import Issued
from blockmark_stream.inputs.issued import read_issued
from blockmark_stream.inputs.ledgers import LedgerLists, open_ledger
from blockmark_stream.inputs.reloading import Lists, Reloading

Labels = dict[int, str | None]


class DetectorSource:
    def __init__(
        self,
        keys_paths: Sequence[Path],
        alpha: float,
        single_payloads: Sequence[str],
        list_files: Sequence[Path],
        tokenizers: Sequence[str],
        second_look: str | None = None,
        ledger: str | None = None,
    ) -> None:
        """Each of `single_payloads` and `list_files` may begin with its issuer's name and "="."""
        if single_payloads and list_files:
            raise ConfigError("give --payload or --payloads, not both")
        self.keys_paths, self._alpha, self._tokenizers = keys_paths, alpha, tokenizers
        self._second_look = second_look
        self.ledger = LedgerLists(ledger) if ledger else None
        self._single_payloads = [_with_issuer(given) for given in single_payloads]
        self._list_files = [(None, str(path)) if path.exists() else _with_issuer(str(path)) for path in list_files]
        self._issued: Issued | None = None
        self._sole_issuer: str | None = None
        """Whose the lists are that name no issuer. They stay that issuer's when another's key is added."""

    def read_lists(self, keyring: Keyring) -> None:
        """Reads the issued lists afresh. If that fails, the last good ones stay."""
        self._read_given_lists(keyring)
        if self.ledger:
            self.ledger.read(keyring)
            self._issued = (self._issued or Issued(None, keyring)).with_ledger(self.ledger.lists)

    def _read_given_lists(self, keyring: Keyring) -> None:
        by_issuer: dict[str | None, Labels] = {}
        for issuer, number in self._single_payloads:
            if not number.strip().isdecimal():
                raise ConfigError(f"--payload takes a whole number, or ISSUER=NUMBER, not {number!r}")
            by_issuer.setdefault(issuer, {})[int(number)] = None
        for issuer, path in self._list_files:
            by_issuer[issuer] = read_issued(Path(path), by_issuer.get(issuer))
        if None in by_issuer and len(by_issuer) > 1:
            raise ConfigError("name the issuer of every list of ids, as in --payloads ISSUER=FILE, or of none")
        if None not in by_issuer:
            self._issued = (
                Issued({str(issuer): ids for issuer, ids in by_issuer.items()}, keyring) if by_issuer else None
            )
        elif self._sole_issuer in {key.issuer for key in keyring.keys}:
            self._issued = Issued({str(self._sole_issuer): by_issuer[None]}, keyring)
        else:
            self._issued = Issued(by_issuer[None], keyring)
            self._sole_issuer = next((key.issuer for key in keyring.detecting_keys()), None)

    def build(self, keyring: Keyring, rule: Rule = "calibrated") -> Detector:
        return Detector(
            keyring,
            alpha=self._alpha,
            payloads=self._issued,
            rule=rule,
            tokenizers=self._tokenizers,
            second_look=self._second_look,
            ledger=open_ledger(self.ledger.location) if self.ledger else None,
        )

    def follow(self) -> Reloading[Detector]:
        """Returns a detector that is built again whenever one of the files or the ledger's list changes."""
        lists = Lists([Path(path) for _, path in self._list_files], self.read_lists)
        lists = lists._replace(version=self.ledger.version) if self.ledger else lists
        return Reloading(self.keys_paths, self.build, lambda keyring: bool(keyring.detecting_keys()), lists)


def _with_issuer(given: str) -> tuple[str | None, str]:
    issuer, equals, rest = given.partition("=")
    return (issuer, rest) if equals else (None, given)
