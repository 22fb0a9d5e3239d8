"""A result in the user's data: writing it without losing their work, and reading it after they have edited it."""

from ._edits import read_guide
from ._fields import (
    check_target,
    clear_for,
    current_markers,
    fit_record,
    get_record,
    is_markers,
    result_layout,
    write_derived,
    write_result,
)
from ._names import Names, category_colors, is_current, likeliest, stamp, stored_colors, written_colors

__all__ = [
    "Names",
    "category_colors",
    "check_target",
    "clear_for",
    "current_markers",
    "fit_record",
    "get_record",
    "is_current",
    "is_markers",
    "likeliest",
    "read_guide",
    "result_layout",
    "stamp",
    "stored_colors",
    "write_derived",
    "write_result",
    "written_colors",
]
