"""Preprocessing."""

from ._align_sections import align_sections

__all__ = ["align_sections"]
