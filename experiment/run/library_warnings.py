"""Passing the warnings of torch and other libraries on to the run's log."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

log = logging.getLogger("labrig")

MAX_WARNINGS = 100  # A warning whose text changes at every step must not fill the log.
# As a message's `extra`, this keeps it off the terminal, where the library has shown it already.
FROM_LIBRARY = {"file_only": True, "is_from_library": True}


@contextmanager
def logging_library_warnings() -> Iterator[None]:
    """Inside the block, log each distinct warning of the `warnings` module and of other loggers, once."""
    show_warning, make_record = warnings.showwarning, logging.getLogRecordFactory()
    logged_texts: set[str] = set()

    def log_once(text: str) -> None:
        """Log a warning as one line, unless it has been logged before."""
        text = " ".join(text.split())
        if text not in logged_texts and len(logged_texts) < MAX_WARNINGS:
            logged_texts.add(text)
            log.warning(text, extra=FROM_LIBRARY)

    def show_and_log(message: Any, category: type[Warning], filename: str, lineno: int, *more: Any) -> None:
        """Show a warning of the `warnings` module as before, and log it."""
        show_warning(message, category, filename, lineno, *more)
        log_once(f"{category.__name__}: {message} ({filename}:{lineno})")

    def make_and_log(*args: Any, **kwargs: Any) -> logging.LogRecord:
        """Make a logger's record, and log it if it is a library's warning.

        A handler would miss the loggers that do not propagate, such as those of torch and transformers.
        """
        record = make_record(*args, **kwargs)
        is_library = (
            record.name and record.name.partition(".")[0] != log.name and record.name != "py.warnings"
        )
        if is_library and record.levelno >= logging.WARNING:
            with suppress(TypeError, ValueError):  # logging itself reports a malformed message.
                log_once(f"{record.name}: {record.getMessage()}")
        return record

    warnings.showwarning = show_and_log  # type: ignore[assignment]
    logging.setLogRecordFactory(make_and_log)
    try:
        yield
    finally:
        warnings.showwarning = show_warning
        logging.setLogRecordFactory(make_record)
