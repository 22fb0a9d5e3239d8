"""The package's logger."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class _StderrHandler(logging.Handler):
    """Looks the stream up for each message, because notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"stdyer: {record.getMessage()}", file=sys.stderr)


logger = logging.getLogger("stdyer")
logger.addHandler(_StderrHandler())
# Under DDP every process takes the same steps, so one of them speaks.
logger.addFilter(lambda _: os.environ.get("LOCAL_RANK", "0") == "0")
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def warn(message: str) -> None:
    """Warn of something that the user can act on, at their own line of code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and Path(frame.f_code.co_filename).is_relative_to(Path(__file__).parent):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """Let only errors through another library's logger."""
    other = logging.getLogger(name)
    level = other.level
    other.setLevel(logging.ERROR)
    try:
        yield
    finally:
        other.setLevel(level)
