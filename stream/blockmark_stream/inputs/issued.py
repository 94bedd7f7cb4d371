"""The file of issued payloads: lines of `id[,label]`."""

import csv
import re
from pathlib import Path

from blockmark import ConfigError

MAX_LINE_LENGTH = 1024

_LINE = re.compile(r'\s*"?(\d{1,40})(?:\.0+)?"? *(?:([,;\t]).*|\s*)')
_BLANK_OR_COMMENT = re.compile(r"[\s,;]*|\s*#(?![A-Z/0]{3}).*")  # "#N/A" and "#REF!" are a spreadsheet's errors
_HEADING = re.compile(r"\s*\"?[^\W\d].*")
_LATER_ID_COLUMN = re.compile(r'(?i)(?!\W*(id|payload)\b).*[,;\t] *"?(id|payload)"? *([,;\t].*)?')


def read_issued(path: Path, earlier: dict[int, str | None] | None = None) -> dict[int, str | None]:
    """Returns each payload's label, which is the second column. Those of the same issuer's `earlier` files are kept."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    issued, listed_any = dict(earlier or {}), False
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_LENGTH:
            raise ConfigError(f"{path}:{number}: the line exceeds the limit of {MAX_LINE_LENGTH} characters")
        if match := _LINE.fullmatch(line):
            cells = next(csv.reader([line], delimiter=match[2], skipinitialspace=True)) if match[2] else ["", ""]
            payload, label = int(match[1]), "".join(cells[1:2]).strip() or None
            if label and issued.get(payload) not in (None, label):
                raise ConfigError(f"{path}:{number}: id {payload} already has another label")
            issued[payload], listed_any = label or issued.get(payload), True
        elif _BLANK_OR_COMMENT.fullmatch(line):
            continue
        elif listed_any or not _HEADING.fullmatch(line):
            raise ConfigError(f"{path}:{number}: expected a whole number, then optionally a comma and a label")
        elif _LATER_ID_COLUMN.fullmatch(line):
            raise ConfigError(f"{path}:{number}: the ids must be in the first column, and their labels in the second")
    return issued
