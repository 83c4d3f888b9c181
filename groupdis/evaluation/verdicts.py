"""From the measured leaks to a verdict in plain words, for each direction."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from groupdis.evaluation.dependence import TOLERANCE
from groupdis.evaluation.leaks import MOST_JUDGED, OTHER, WHAT_VARIES, Leak

DIRECTIONS = {"group_in_instance": "group", "instance_in_group": "instance"}  # to the home code
QUESTIONS = {
    "group_in_instance": "Is the group kept out of the instance code?",
    "instance_in_group": "Is the single image kept out of the group code?",
}
SMALL_GROUPS = "The groups are too small to rule out a leak that differs in each of them."
_REMEDIES = {
    "group": "Train on more groups, for more steps (--steps), or with a smaller instance code "
    "(--instance-dims). If the groups differ in their poses or settings, even those out: a code "
    "that holds them tells the group.",
    "instance": "Train on more groups, with images that differ more within each, for more steps "
    "(--steps), or with a smaller group code (--group-dims). Until then, average the group codes "
    "of several images of a group.",
}
_GIVE_A_FACTOR = (
    "Give a factor that varies within groups, such as a further CSV column. That also tests for "
    "what the instance code has missed."
)
_NEEDS = {
    "group": "two groups of several images, or a known factor that a group's members share",
    "instance": "groups of several images, or a known factor that varies within groups",
}


class Verdict(NamedTuple):
    result: str  # "pass", "fail" or "not measured"
    reason: str
    advice: str = ""  # what to try next
    # Of the strongest leak, if any was measured:
    effect: float | None = None
    interval: tuple[float, float] | None = None


def strongest(leaks: Sequence[Leak]) -> Leak:
    """Return the leak that decides the verdict."""
    return max(leaks, key=lambda x: (x.result == "fail", x.result != "pass", x.found.effect))


def verdict(
    home: str, leaks: Sequence[Leak], untested: Sequence[str] = (), on: str = "all images"
) -> Verdict:
    """Say whether what belongs in the code `home` is kept out of the other one.

    `on` names the images that `leaks` were measured on, and `untested` the factors that were not.
    """
    names = ", ".join(f"“{name}”" for name in untested)
    rest = f" Nothing can be said of {names}, which did not vary." if untested else ""
    if not leaks:
        return Verdict(
            "not measured",
            f"On {on}, there was nothing to test.{rest}",
            f"This needs {_NEEDS[home]}.",
        )
    worst, code = strongest(leaks), f"the {OTHER[home]} code"
    found = worst.found
    size = (
        f"In the part of that code that depends on it most, {worst.subject} explains "
        f"{found.effect:.1%} of the variance "
        f"(interval {found.low:.1%} to {found.high:.1%}, from {found.images:,} images). "
        f"The tolerance is {TOLERANCE:.0%}."
    )
    if worst.result == "fail":
        failed = ", ".join(leak.subject for leak in leaks if leak.result == "fail")
        reason = f"{code} leaks {failed}. {size} The leak shows {found.form}."
        advice = _REMEDIES[home]
    elif worst.result == "not measured":
        detail = size if found.form else f"Only {found.images:,} images could be used."
        reason = f"there is too little data to tell whether {code} leaks {worst.subject}. {detail}"
        unsettled = [leak.found for leak in leaks if leak.result != "pass"]
        advice = _more_data(max(max(x.needed, 1.5 * x.images) for x in unsettled))
    else:
        tested = ", ".join(leak.subject for leak in leaks)
        constant = "It does not vary within groups." if home == "instance" else "It does not vary."
        reason = f"{code} keeps out {tested}. {size if found.form else constant}"
        if not all(leak.found.each_group for leak in leaks):
            reason += f" {SMALL_GROUPS}"
        advice = _GIVE_A_FACTOR if worst.factor == WHAT_VARIES else ""
    return Verdict(
        worst.result, f"On {on}, {reason}{rest}", advice, found.effect, (found.low, found.high)
    )


def empty_code(fault: str) -> Verdict:
    """An empty code leaks nothing, which proves nothing."""
    advice = "Train for more steps (--steps), and check that a group's images share something."
    return Verdict("fail", fault, advice)


def _more_data(needed: float) -> str:
    if needed == math.inf:
        return (
            "The code's spread depends on the factor, and groups this small cannot show whether it "
            "does so within them. More images in each group would settle it."
        )
    if needed > MOST_JUDGED:
        return (
            f"It would take over {MOST_JUDGED:,} images, the most that are judged. Use larger "
            "groups or smaller codes, or treat the effect as a leak of about the tolerance."
        )
    step = 10 ** (int(math.log10(needed)) - 1)
    return (
        f"About {math.ceil(needed / step) * step:,} held-out images, in groups of these sizes, "
        "would probably settle it. Give them to `groupdis evaluate`."
    )
