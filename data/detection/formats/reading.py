"""What the readers of one dataset share: the user's choices, and what there is to tell afterwards."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from data.detection.formats.annotations import TEXT_KEYS

log = logging.getLogger("labrig")

Level = Literal["block", "line", "word"]


@dataclass
class Reading:
    level: Level = "line"
    text_field: str | None = None
    problems: list[str] = field(default_factory=list)
    fields_seen: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, object] = field(default_factory=dict)

    def note(self, what: str, place: object) -> None:
        """Each `what` gets one warning, with a count and its first place."""
        self.counts[what] += 1
        self.examples.setdefault(what, place)

    def text_key(self, fields: Mapping[str, object]) -> str | None:
        """Which of these fields, whose names people choose, holds the text."""
        self.fields_seen.update(fields)
        names = {name.strip().lower(): name for name in fields}
        wanted = [self.text_field.lower()] if self.text_field else TEXT_KEYS
        return next((names[name] for name in wanted if name in names), None)

    def note_unread(self, name: str, place: object) -> None:
        if not self.text_field:
            self.note(f"values of `{name}`, which are read as text only with `text_field: {name}`", place)

    def finish(self) -> None:
        for what, count in self.counts.items():
            log.warning(f"{what}: {count}, such as {self.examples[what]}")
        if self.text_field and not self.text_key(dict.fromkeys(self.fields_seen)):
            names = ", ".join(sorted(self.fields_seen))
            fix = f"choose from {names}" if names else "it is for Label Studio, CVAT and Pascal VOC"
            self.problems.append(f"no label has the `text_field` {self.text_field}; {fix}")
