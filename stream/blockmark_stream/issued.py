"""The file of issued payloads: lines of `id[,label]`."""

import re
from pathlib import Path

from blockmark import ConfigError

_LINE = re.compile(r'\s*"?(\d{1,20})(?:\.0+)?"?\s*(?:[,;\t].*)?')
_BLANK_OR_COMMENT = re.compile(r"[\s,;]*|\s*#(?![A-Z/0]{3}).*")  # "#N/A" and "#REF!" are a spreadsheet's errors
_HEADING = re.compile(r"\s*\"?[^\W\d].*")


def read_issued(path: Path) -> list[int]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    issued: list[int] = []
    for number, line in enumerate(lines, 1):
        if match := _LINE.fullmatch(line):
            issued.append(int(match[1]))
        elif not _BLANK_OR_COMMENT.fullmatch(line) and (issued or not _HEADING.fullmatch(line)):
            raise ConfigError(f"{path}:{number}: expected a whole number, then optionally a comma and a label")
    return issued
