"""What an evaluation found."""

from dataclasses import dataclass, field
from typing import Any

from groupdis.data import ImageSet
from groupdis.evaluation.dependence import TOLERANCE
from groupdis.evaluation.leaks import Leak
from groupdis.evaluation.pixel_pca import PixelPCA
from groupdis.evaluation.readings import Reading
from groupdis.evaluation.verdicts import Verdict


@dataclass
class Evaluation:
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by the keys of DIRECTIONS
    readings: list[Reading] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # By the images that they were measured on, and those that the verdicts are about.
    leaks: dict[str, list[Leak]] = field(default_factory=dict, repr=False)
    judged: str | None = None
    # For the pictures of a model's report.
    tested: ImageSet | None = field(default=None, repr=False)
    pca: PixelPCA | None = field(default=None, repr=False)

    @property
    def passed(self) -> bool:
        """Whether every verdict that could be measured is a pass, and there is one."""
        return {verdict.result for verdict in self.verdicts.values()} - {"not measured"} == {"pass"}

    def as_json(self) -> dict[str, Any]:
        """`scores` gains FACTOR_from_CODE: the MLP's score, or for a leak the highest of all."""
        read = {
            f"{r.factor}_from_{code}": r.figure(code) for r in self.readings for code in r.scores
        }
        return {
            "verdicts": {name: found._asdict() for name, found in self.verdicts.items()},
            "tolerance": TOLERANCE,
            "judged": self.judged,
            "leaks": {on: [leak.as_json() for leak in leaks] for on, leaks in self.leaks.items()},
            "scores": read | self.scores,
            "probes": [reading._asdict() for reading in self.readings],
            "notes": self.notes,
        }

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        from groupdis.evaluation.report import notebook_html  # which imports this module

        return notebook_html(self)
