"""What the terminal shows. Messages and progress go to stderr, which leaves stdout for results."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from concern.masking import masking_output
from concern.stdio import redirect_to_null, reopen_closed_stdio
from experiment.distributed.ranks import current_rank
from experiment.run.library_warnings import logging_library_warnings

log = logging.getLogger("labrig")

FILE_ONLY = {"file_only": True}  # As a message's `extra`, this keeps the message off the terminal.


class Console(logging.Handler):
    """A log handler that prints above any progress bar.

    It also keeps the first messages in a backlog, since the run's log file does not exist yet.
    """

    def __init__(self, level: str) -> None:
        """Create a log handler that shows messages from `level` up, such as "info"."""
        super().__init__()
        self.shown_level = logging.getLevelNamesMapping()[level.upper()]
        self.backlog: list[logging.LogRecord] | None = []
        self.rank = current_rank().rank

    def emit(self, record: logging.LogRecord) -> None:
        """Add a message to the backlog, if one is kept, and print it if its level and this rank qualify."""
        if self.backlog is not None:
            self.backlog.append(record)
        # Until the work starts, all processes log the same, so only rank 0 prints. From then on, the
        # other processes print their warnings, which may differ.
        if self.rank and (self.backlog is not None or record.levelno < logging.WARNING):
            return
        if record.levelno < self.shown_level or getattr(record, "file_only", False):
            return
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        if self.rank:
            prefix += f"process {self.rank}: "
        try:
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)
        except (OSError, ValueError):
            # Standard error has gone or is closed, which is no reason to lose the run.
            self.shown_level = logging.CRITICAL + 1
            redirect_to_null(sys.stderr)

    def take_backlog(self) -> list[logging.LogRecord]:
        """Return the messages logged so far, for the run's log file, and stop collecting them.

        From then on, ranks other than 0 print their warnings too.
        """
        backlog, self.backlog = self.backlog or [], None
        return backlog


@contextmanager
def console(level: str) -> Iterator[Console]:
    """Inside the block, print labrig's messages of this level and above. Yield the handler that does so.

    Secrets are masked in all that the block prints, and in an error that it raises. Libraries' warnings are
    logged too, for the run's log file.
    """
    reopen_closed_stdio()
    handler = Console(level)
    log.setLevel(min(handler.shown_level, logging.INFO))
    log.propagate = False
    log.addHandler(handler)
    try:
        with masking_output(), logging_library_warnings():
            yield handler
    finally:
        log.removeHandler(handler)
        log.propagate = True


def is_interactive() -> bool:
    """Return whether messages go to a terminal or a notebook, where a progress bar can be redrawn."""
    with suppress(ValueError):  # The user's code may have closed standard error.
        return sys.stderr.isatty() or "ipykernel" in sys.modules
    return False


def progress_bar(total: int | None, label: str, unit: str, initial: int = 0) -> "tqdm[Any]":
    """Return a progress bar, which shows only in the main process and only in a terminal or a notebook."""
    return tqdm(
        total=total,
        desc=label,
        unit=unit,
        initial=initial,
        leave=False,
        dynamic_ncols=True,
        bar_format="{l_bar}{bar}| {n}/{total_fmt} {remaining} left, {rate_fmt}{postfix}" if total else None,
        disable=not is_interactive() or current_rank().rank > 0,
    )
