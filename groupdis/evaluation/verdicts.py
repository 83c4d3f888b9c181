"""From the probes' readings to a plain verdict on the leak in each direction."""

from collections.abc import Sequence
from typing import NamedTuple

TOLERANCE = 0.05  # of what the right code gives away beyond chance
OTHER = {"instance": "group", "group": "instance"}


class Reading(NamedTuple):
    """What the probes read of one factor from each code."""

    factor: str
    home: str  # the code that should hold it
    measure: str  # "accuracy" or "R²"
    chance: float
    samples: int  # independent test cases
    scores: dict[str, dict[str, float]]  # by code, then by probe

    def best(self, code: str) -> float:
        return max(self.scores[code].values())

    @property
    def margin(self) -> float:
        """How far above chance luck can lift a probe: about three standard errors."""
        if self.measure == "accuracy":
            return (3 * (self.chance * (1 - self.chance) * self.samples) ** 0.5 + 1) / self.samples
        return 10 / self.samples

    @property
    def limit(self) -> float:
        """The score from the wrong code above which it leaks."""
        return self.chance + max(TOLERANCE * (self.best(self.home) - self.chance), self.margin)

    @property
    def telling(self) -> bool:
        """Whether a leak of a third of what the right code gives away would have shown."""
        return 3 * self.margin < self.best(self.home) - self.chance


class Verdict(NamedTuple):
    result: str  # "pass", "fail" or "not measured"
    reason: str


def verdict(
    home: str, readings: Sequence[Reading], skipped: Sequence[str], faults: Sequence[str]
) -> Verdict:
    """Say whether what belongs in the code `home` is kept out of the other one.

    `skipped` names factors of that code that could not be probed. `faults` are reasons why a code
    is empty. An empty code leaks nothing, which proves nothing.
    """
    if faults:
        return Verdict("fail", " ".join(faults))
    other, tested = OTHER[home], [reading for reading in readings if reading.home == home]

    def told(readings: Sequence[Reading]) -> str:
        return "; ".join(
            f"“{r.factor}” at {r.measure} {r.best(other):.3f} (chance {r.chance:.3f}, limit "
            f"{r.limit:.3f}, {home} code {r.best(home):.3f})"
            for r in readings
        )

    if leaks := [reading for reading in tested if reading.best(other) > reading.limit]:
        return Verdict("fail", f"The {other} code leaks {told(leaks)}.")
    unclear = [reading for reading in tested if not reading.telling]
    if doubts := [r for r in unclear if r.best(other) > r.chance + r.margin / 2]:
        reason = f"It may leak, but too few images were tested to tell: {told(doubts)}."
        return Verdict("not measured", reason)
    untested = ", ".join(f"“{name}”" for name in [*(r.factor for r in unclear), *skipped])
    if kept := [reading for reading in tested if reading.telling]:
        rest = f" Nothing can be said of {untested}." if untested else ""
        return Verdict("pass", f"No leak was found. The {other} code gives {told(kept)}.{rest}")
    if tested:
        reason = f"On this few images, even the {home} code is too near chance: {told(tested)}."
        return Verdict("not measured", reason)
    if skipped:
        return Verdict("not measured", f"{untested} could not be probed; the notes say why.")
    needed = {
        "instance": "a known factor that varies within groups, such as a further CSV column",
        "group": "group ids, or a known factor that a group's members share",
    }
    return Verdict("not measured", f"This needs {needed[home]}.")
