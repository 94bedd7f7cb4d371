"""The time by which streams and authors fall silent."""

from dataclasses import dataclass


@dataclass
class Clock:
    """Counts only the seconds in which a source could have sent something, so that downtime is not silence.

    It is therefore no time of day, and only its differences mean anything.
    """

    now: float = 0.0
    latest_stamp: float = 0.0
    """The latest timestamp that is accounted for."""

    def wait(self, seconds: float) -> None:
        """Adds silence that a runner has witnessed."""
        self.now += seconds
        self.latest_stamp += seconds

    def observe(self, stamp: float, longest_gap: float) -> None:
        """Follows a log's timestamps, so that working through a backlog takes as long as the backlog did.

        A long gap may have been an outage, or a producer whose clock is wrong, so it counts as `longest_gap`.
        That producer's further records then add no more than the time between them.
        """
        if stamp > self.latest_stamp:
            self.now += min(stamp - self.latest_stamp, longest_gap)
            self.latest_stamp = stamp
