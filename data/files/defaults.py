"""Telling the user what a dataset chose for the keys that the experiment file left out."""

import logging
from collections import Counter, defaultdict

log = logging.getLogger("labrig")


class DefaultChoices:
    """The values that a dataset chose for keys that were not given, such as the `format` of its labels.

    Such a choice rests on the names or the contents of files, so it can be wrong. It is therefore always
    printed, in the words with which the user can override it.
    """

    def __init__(self) -> None:
        self.counts_by_key: dict[str, Counter[str]] = defaultdict(Counter)

    def record(self, key: str, value: object) -> None:
        """Note that `value` was chosen for `key`. A key may get other values for other files or rows."""
        self.counts_by_key[key][str(value)] += 1

    def announce(self, subject: object) -> None:
        """Log one line with all the choices that were made in reading `subject`, if there are any."""
        descriptions = []
        for key, counts in self.counts_by_key.items():
            if len(counts) == 1:
                descriptions += [f"`{key}: {value}`" for value in counts]
            else:
                choices = [f"`{key}: {value}` ({count}×)" for value, count in counts.most_common()]
                descriptions.append(" and ".join(choices))
        if descriptions:
            log.info(f"{subject} is read with {', '.join(descriptions)} by default; set a key to change it")
