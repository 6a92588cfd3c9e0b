"""What all the readers of one dataset share: the user's settings, and the messages for the user."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from data.detection.formats.fields import TEXT_KEYS, as_text, usual_text
from data.detection.formats.names import LabelFormat
from data.files.defaults import DefaultChoices

log = logging.getLogger("labrig")

Level = Literal["block", "line", "word"]


@dataclass
class ReadContext:
    """The settings with which a dataset's labels are read, and what the readers have to report.

    The first four fields are the keys of ImageDataset with those names. Readers add to `problems` whatever
    must stop the run, and record in `defaults` what they chose where a key was not given.
    """

    format: LabelFormat | None = None
    level: Level = "line"
    text_field: str | None = None
    ignore_text: str | None = None
    problems: list[str] = field(default_factory=list)
    defaults: DefaultChoices = field(default_factory=DefaultChoices)
    field_names_seen: set[str] = field(default_factory=set)
    message_counts: Counter[tuple[int, str]] = field(default_factory=Counter)  # A key is (level, subject).
    first_places: dict[str, object] = field(default_factory=dict)

    def record_format(self, label_format: LabelFormat) -> None:
        """Record that a file is read in this format, so that it is printed if the user gave no `format`."""
        if self.format is None:
            self.defaults.record("format", label_format)

    def count_warning(self, subject: str, place: object) -> None:
        """Count one occurrence of the warning `subject` at `place`, such as a file and a line.

        `log_messages` later logs each subject once, so that a large dataset does not flood the log.
        """
        self.count_message(logging.WARNING, subject, place)

    def count_message(self, level: int, subject: str, place: object) -> None:
        """Count one occurrence of the message `subject` at `place`, such as a file and a line.

        `log_messages` later logs each subject once, with its count, at the logging `level`.
        """
        self.message_counts[level, subject] += 1
        self.first_places.setdefault(subject, place)

    def find_text_field(self, field_names: Iterable[str]) -> str | None:
        """Return the name of the field that holds a region's text, or None if there is no such field.

        This is for formats whose users name the fields themselves. The field is the one that `text_field`
        names, or by default the first of TEXT_KEYS, in any letter case.
        """
        names_by_lower_case = {}
        for name in field_names:
            self.field_names_seen.add(name)
            names_by_lower_case[name.strip().lower()] = name
        if self.text_field:
            return names_by_lower_case.get(self.text_field.lower())
        for key in TEXT_KEYS:
            if key in names_by_lower_case:
                self.defaults.record("text_field", names_by_lower_case[key])
                return names_by_lower_case[key]
        return None

    def text_in(self, fields: Mapping[str, Any], usual_keys: tuple[str, ...]) -> str:
        """Return the text in a JSON label's `text_field`, or by default in the first of `usual_keys`."""
        if self.ignore_text and as_text(fields.get("label")) == self.ignore_text:
            return self.ignore_text  # LabelMe's class marks the region, whichever field has its text.
        if not self.text_field:
            return usual_text(fields, usual_keys)
        name = self.find_text_field(fields)
        return as_text(fields[name]) if name else ""

    def count_unread_field(self, name: str, place: object) -> None:
        """Count a warning that the field `name` is not read, though it may hold the text.

        There is no warning if the user chose a field with `text_field`.
        """
        if not self.text_field:
            subject = f"values of `{name}`, which are read as text only with `text_field: {name}`"
            self.count_warning(subject, place)

    def log_messages(self) -> None:
        """Log one message for each subject that was counted, with its count and its first location."""
        for (level, subject), count in self.message_counts.items():
            log.log(level, f"{subject}: {count}, such as {self.first_places[subject]}")

    def check_text_field(self) -> None:
        """Add a problem if `text_field` was given but no label has it. Call this after reading."""
        if self.text_field and not self.find_text_field(list(self.field_names_seen)):
            names = ", ".join(sorted(self.field_names_seen))
            fix = f"choose from {names}" if names else "remove it, since these labels have no named fields"
            self.problems.append(f"no label has the `text_field` {self.text_field}; {fix}")
