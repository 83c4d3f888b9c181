"""Scores, verdicts and reports, for a model or for any arrays of codes."""

from groupdis.evaluation.board import Board
from groupdis.evaluation.codes import score_codes
from groupdis.evaluation.metrics import dci, mig
from groupdis.evaluation.models import evaluate
from groupdis.evaluation.report import summary, write_report
from groupdis.evaluation.results import Evaluation

__all__ = [
    "Board",
    "Evaluation",
    "dci",
    "evaluate",
    "mig",
    "score_codes",
    "summary",
    "write_report",
]
