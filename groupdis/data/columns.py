"""What a user has said of their table's columns. A run remembers it for later tables."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Columns:
    path: str | None = None
    group: str | int | None = None  # for a Dataset, a key or a position in its items
    kinds: dict[str, str] = field(default_factory=dict)  # "classes" or "numbers", by factor
    circular: dict[str, float] = field(default_factory=dict)  # the periods of such factors
    splits: bool = True  # folders or a column that look like a split are one
