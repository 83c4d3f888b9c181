"""Progress bars on a terminal or in a notebook, and a few lines where output goes to a log."""

import math
import os
import sys
from typing import Any

_MOST_LINES, _SECONDS_BETWEEN = 10, 10


class _Lines:
    """A file that writes each state of a bar on a line of its own."""

    last = ""

    def write(self, text: str) -> None:
        if text.strip() not in ("", self.last):
            self.last = text.strip()
            print(self.last, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress_bar(shown: bool, title: str, total: int, unit: str, **how: Any) -> Any:
    from tqdm import tqdm  # not at the top, which keeps --help quick

    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        how |= {"mininterval": 0.5}
    else:
        how |= {
            "file": _Lines(),
            "bar_format": "{desc}: {n:,} of {total:,} [{elapsed}<{remaining}, {rate_fmt}{postfix}]",
            "miniters": total / _MOST_LINES,
            "mininterval": _SECONDS_BETWEEN,
            "maxinterval": math.inf,
        }
    return tqdm(desc=title, total=total, unit=unit, disable=not shown, **how)


def say(text: str, file: Any = None) -> None:
    """Print on the first rank alone."""
    if os.environ.get("RANK", "0") == "0":
        print(text, file=file, flush=True)
