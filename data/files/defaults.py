"""Logging what a dataset chose for the settings that the experiment file left out."""

import logging
from collections import Counter, defaultdict

log = logging.getLogger("labrig")


class DefaultChoices:
    """The values that a dataset chose for settings that were not given, such as the `format` of its labels.

    Such a choice is inferred from the names or the contents of files, so it can be wrong. It is therefore
    always logged, in the form `key: value` that the user would write to override it.
    """

    def __init__(self) -> None:
        self.counts_by_key: dict[str, Counter[str]] = defaultdict(Counter)

    def record(self, key: str, value: object) -> None:
        """Count one choice of `value` for the setting `key`. The choice may differ from file to file."""
        self.counts_by_key[key][str(value)] += 1

    def announce(self, subject: object) -> None:
        """Log the recorded defaults in one line, if there are any. `subject` names the data being read."""
        descriptions = []
        for key, counts in self.counts_by_key.items():
            if len(counts) == 1:
                descriptions += [f"`{key}: {value}`" for value in counts]
            else:
                choices = [f"`{key}: {value}` ({count}×)" for value, count in counts.most_common()]
                descriptions.append(" and ".join(choices))
        if descriptions:
            log.info(f"{subject} is read with {', '.join(descriptions)} by default; set a key to change it")
