"""Judge simulated codes whose leaks are known, and print how often each verdict was given.

Every case follows from its seed. A leak is planted so that the target explains three times the
tolerance of the variance of one function of the code, with classes counted as equally common.
"""

import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TextIO

import click
import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import hyp0f1
from scipy.stats import chi2, ncx2, norm
from torch import Tensor
from tqdm import tqdm

from groupdis.evaluation.dependence import CLEAR_LEAK, TOLERANCE
from groupdis.evaluation.folds import centred, numbered, sums
from groupdis.evaluation.leaks import Factor, find_leaks
from groupdis.evaluation.verdicts import SMALL_GROUPS, Verdict, verdict

# "group" asks whether the instance code holds the group. The others ask whether the group code
# holds a factor of that kind, or, with "ids alone", part of the instance code.
TARGETS = ("group", "continuous", "circular", "rare", "correlated", "ids alone")
LEAKS = ("mean", "spread", "one bit", "rotated", "non-monotonic", "per group")
DIMENSIONS = (2, 16, 64, 256)
RARE = 0.05
MISSED = 0.001  # the share of leaks that the oracle may pass
_NULL_DRAWS = 3  # of each independent case
# Images and groups. 10,000 groups need more images than 2,000, as each needs two.
STANDARD, MANY = "2,000 images", "30,000 images in 10,000 groups"
BORDERLINE = "2,000 images, rotated leaks of just the tolerance"
LAYOUTS = {
    STANDARD: [(2_000, groups) for groups in (2, 10, 100, 500, 1_000)],
    "60 to 600 images": [(60, 2), (60, 15), (200, 2), (200, 10), (200, 100), (600, 6), (600, 150)],
    MANY: [(30_000, 10_000)],
}


class Case(NamedTuple):
    target: str
    leak: str | None
    images: int
    groups: int
    long_tailed: bool
    dimensions: int
    seed: int = 0
    effect: float = CLEAR_LEAK

    @property
    def digest(self) -> int:
        return zlib.crc32(repr(tuple(self)).encode())


SPLITS: list[tuple[str, Callable[[Case], object]]] = [
    ("{:,} groups", lambda case: case.groups),
    ("{} dimensions", lambda case: case.dimensions),
    ("target: {}", lambda case: case.target),
    ("leak: {}", lambda case: case.leak),
]


def group_ids(case: Case) -> Tensor:
    """Long-tailed groups have an image each, and share the rest in proportion to 1 / rank."""
    if not case.long_tailed:
        return torch.arange(case.images) % case.groups
    weights = 1 / torch.arange(1.0, case.groups + 1)
    weights[0] *= 3  # so that two groups differ too, by 6 to 1
    rest = torch.multinomial(weights, case.images - case.groups, replacement=True)
    return torch.cat([torch.arange(case.groups), rest])


def draw_factor(kind: str, ids: Tensor, traits: Tensor) -> Tensor:
    if kind == "rare":
        return (torch.randperm(len(ids)) < RARE * len(ids)).long()
    if kind == "circular":
        return 2 * torch.pi * torch.rand(len(ids), 1)
    return torch.randn(len(ids), 1) + (2 * traits[ids, :1] if kind == "correlated" else 0)


def planted(case: Case, cause: Tensor, ids: Tensor, noise: Tensor) -> Tensor:
    """Return standard `noise` with a leak of `cause` in it, of the case's size."""
    within = case.target != "group"
    signal = {
        "one bit": (cause > cause.unique().quantile(0.5)).float(),
        # Two values have no function that is not monotonic.
        "non-monotonic": (cause - cause.mean()).abs() if len(cause.unique()) > 2 else cause,
    }.get(case.leak or "", cause)

    def variance(values: Tensor) -> float:
        """Between the values of the target, as the effect counts it."""
        if case.target == "rare":
            return (values.max() - values.min()).item() ** 2 / 4
        if within:
            return centred(values[:, None], ids).square().sum().item() / (len(ids) - case.groups)
        return (
            (torch.zeros(case.groups).scatter_(0, ids, values)[ids.bincount() > 1])
            .var(correction=0)
            .item()
        )

    odds = case.effect / (1 - case.effect)
    if case.leak != "spread":
        return noise + (signal - signal.mean()) * (odds / max(variance(signal), 1e-9)) ** 0.5

    # The function is the absolute value, whose mean is scale * sqrt(2 / pi).
    def excess(ratio: float, wide: Tensor) -> float:
        scales = ratio**wide
        return (
            2 / torch.pi * variance(scales)
            - odds * (1 - 2 / torch.pi) * scales.square().mean().item()
        )

    # The upper half is wider. Where too few groups straddle it for such an effect, fewer are.
    choices = [(cause > cut).float() for cut in cause.unique().quantile(torch.arange(10, 20) / 20)]
    wide = next((wide for wide in choices if excess(100, wide) > 0), choices[0])
    scales = (brentq(excess, 1, 100, (wide,)) if excess(100, wide) > 0 else 100) ** wide
    return noise * scales / scales.square().mean().sqrt()


def simulate(case: Case) -> tuple[dict[str, Tensor], Tensor, dict[str, Factor], Tensor]:
    """Return the codes, the groups, the factors, and the values that leak."""
    torch.manual_seed(case.digest)
    ids, traits = group_ids(case), torch.randn(case.groups, case.dimensions)
    instance, noise = torch.randn(2, case.images, case.dimensions)
    factors = {}
    if case.target == "group":
        wrong, cause = instance, traits[ids, 0]
    elif case.target == "ids alone":
        wrong, cause = noise, instance[:, -1]
    else:
        values = draw_factor(case.target, ids, traits)
        factors["factor"] = Factor(values, "instance", circular=case.target == "circular")
        wrong, cause = (
            noise,
            (values.cos() if case.target == "circular" else values).float().flatten(),
        )
    if case.leak:
        wrong[:, 0] = planted(case, cause, ids, wrong[:, 0])
    if case.leak == "rotated":
        wrong.copy_(wrong @ torch.linalg.qr(torch.randn(case.dimensions, case.dimensions)).Q)
    if case.leak == "per group":
        # A reflection takes the first axis to a direction of the group's own.
        mirrors = torch.nn.functional.normalize(torch.randn_like(traits))
        mirrors[:, 0] -= 1
        mirrors = torch.nn.functional.normalize(mirrors)[ids]
        wrong -= 2 * mirrors * (mirrors * wrong).sum(1, keepdim=True)
    return {"instance": instance, "group": traits[ids] + 0.3 * noise}, ids, factors, cause


def judge(case: Case) -> Verdict:
    codes, ids, factors, _ = simulate(case)
    home = "group" if case.target == "group" else "instance"
    return verdict(home, *find_leaks(home, codes, numbered(ids), factors, "group"))


def oracle_refusals(case: Case) -> float:
    """Return how often the best test must refuse an independent code, to pass `MISSED` of leaks.

    It is the likelihood-ratio test for a leak per group, and knows all but the groups' directions.
    A group's squared sum of signal times code is then chi-squared, and noncentral if it leaks.
    """
    _, ids, _, cause = simulate(case)
    signal = centred(planted(case, cause, ids, torch.zeros(len(ids)))[:, None], ids)
    energies = sums(signal.square(), ids)
    # One group with a strength of 300 decides alone, and more would overflow.
    strengths = energies[energies > 0].clamp(max=300).double().numpy()[:, None]
    width, quantiles = case.dimensions, torch.linspace(0.005, 0.995, 100).numpy()
    null, leak = (
        np.log(hyp0f1(width / 2, strengths * squares / 4)) - strengths / 2
        for squares in (chi2.ppf(quantiles, width), ncx2.ppf(quantiles, width, strengths))
    )
    # The sum of the groups' log ratios is nearly normal.
    least = norm.ppf(MISSED, leak.mean(1).sum(), leak.var(1).sum() ** 0.5)
    return float(norm.sf(least, null.mean(1).sum(), null.var(1).sum() ** 0.5))


def cases(
    layouts: Iterable[tuple[int, int]], dimensions: Iterable[int], seed: int
) -> Iterator[Case]:
    for target, leak, layout, long_tailed, size in itertools.product(
        TARGETS, (None, *LEAKS), layouts, (False, True), dimensions
    ):
        # What the instance code holds of the group differs by group as it is.
        if (target, leak) != ("group", "per group"):
            for draw in range(1 if leak else _NULL_DRAWS):
                yield Case(target, leak, *layout, long_tailed, size, _NULL_DRAWS * seed + draw)


def row(title: str, results: list[tuple[Case, Verdict]]) -> str:
    cells = [title]
    for leaking, shown in [(False, ("pass", "fail")), (True, ("fail", "pass"))]:
        given = [found.result for case, found in results if bool(case.leak) == leaking]
        counts = [f"{given.count(name) / len(given):.1%}" if given else "" for name in shown]
        cells += [f"{len(given):,}" if given else "", *counts]
    return f"| {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.option("--seed", default=0, help="Another one gives other cases. [0]")
@click.option("--share", default=1.0, help="Judge only about this share of the cases. [1]")
@click.option("--log", type=click.File("w"), help="A file for each case's verdict, as JSON lines.")
@click.option("--only", default="", help="Judge only the sets whose names hold this text.")
def main(seed: int, share: float, only: str, log: TextIO | None) -> None:
    print(f"| cases | independent | pass | fail | leaking | fail | pass |\n{'|---' * 7}|")
    passed_leaks = []
    sets = {
        name: list(cases(layouts, DIMENSIONS[1::2] if name == MANY else DIMENSIONS, seed))
        for name, layouts in LAYOUTS.items()
    }
    sets[BORDERLINE] = [c._replace(effect=TOLERANCE) for c in sets[STANDARD] if c.leak == "rotated"]
    for name, every in sets.items():
        if only not in name:
            continue
        chosen = [case for case in every if case.digest % 1000 < 1000 * share]
        results = [(case, judge(case)) for case in tqdm(chosen, name, mininterval=10)]
        print(row(f"**{name}**", results), flush=True)
        for title, key in SPLITS if name == STANDARD else ():
            for value in dict.fromkeys(filter(None, map(key, chosen))):
                print(row(title.format(value), [r for r in results if key(r[0]) == value]))
        passed_leaks += [
            v for c, v in results if c.leak and c.effect == CLEAR_LEAK and v.result == "pass"
        ]
        if log:
            log.writelines(json.dumps(c._asdict() | found._asdict()) + "\n" for c, found in results)
    warned = sum(SMALL_GROUPS in found.reason for found in passed_leaks)
    print(f"\nOf {len(passed_leaks)} clear leaks that passed, {warned} were told: {SMALL_GROUPS}")
    # Each kind of independent case has one with a leak per group, unless its target is the group.
    kinds = sum(not case.leak for case in sets[STANDARD]) / _NULL_DRAWS
    refused = sum(oracle_refusals(case) for case in sets[STANDARD] if case.leak == "per group")
    print(
        f"With {STANDARD}, an oracle that passes {MISSED:.1%} of the leaks per group can pass "
        f"{1 - refused / kinds:.1%} of the independent codes."
    )


if __name__ == "__main__":
    main()
