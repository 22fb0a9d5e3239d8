"""A fitted pipeline as plain arrays, in `uns` or in a file."""

from ._codec import decode, decode_patterns, decode_tree, encode
from ._files import read_arrays, replacing, write_arrays
from ._migrations import current

__all__ = ["current", "decode", "decode_patterns", "decode_tree", "encode", "read_arrays", "replacing", "write_arrays"]
