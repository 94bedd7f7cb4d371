"""The file of issued payloads: lines of `id[,label]`."""

import re
from pathlib import Path

from blockmark import ConfigError

_LINE = re.compile(r'\s*"?(\d{1,20})"?\s*(?:[,;\t].*)?')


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
        elif not line.strip(" ,;\t") or line.lstrip().startswith("#"):
            continue
        elif issued or not re.match(r'\s*"?(id|payload)', line, re.IGNORECASE):
            raise ConfigError(f"{path}:{number}: expected a whole number, then optionally a comma and a label")
    return issued
