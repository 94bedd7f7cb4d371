"""Redraws the tables of docs/paper.md in place, and the figures and the full grid in docs/paper/."""

import re
import sys
from pathlib import Path

from benchmarks import corpus
from benchmarks.paper import codes, detection, theory, tradeoff
from benchmarks.paper.rig import Rig

PAGE = Path(__file__).parents[2] / "docs" / "paper.md"
FOLDER = PAGE.with_suffix("")


def attacks(rig):
    cells = detection.grid(rig)
    detection.write_grid(cells, FOLDER / "grid.csv")
    detection.draw(cells, FOLDER)
    return detection.beside_the_paper(cells)


PARTS = {
    "false-alarms": theory.false_alarms,
    "attacks": attacks,
    "severity": detection.severity,
    "baselines": detection.baselines,
    "bit-errors": lambda rig: theory.bit_errors(rig, FOLDER),
    "quality": tradeoff.text_quality,
    "timings": theory.timings,
    "algorithm-3": lambda _: theory.algorithm_3(),
    "peers": lambda rig: tradeoff.against_peers(rig, FOLDER),
    "codes": codes.all_codes,
    "plans": codes.plans,
}


def main():
    parser = corpus.arguments(__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="all by default")
    options = parser.parse_args()
    rig = Rig(options.data)
    FOLDER.mkdir(exist_ok=True)
    for name in options.part or PARTS:
        print(name, file=sys.stderr, flush=True)
        print(drawn := PARTS[name](rig), flush=True)
        place = re.compile(rf"(?<=<!-- {name} -->\n)(\|.*\n)*")
        PAGE.write_text(place.sub(lambda _, drawn=drawn: drawn, PAGE.read_text()))


if __name__ == "__main__":
    main()
