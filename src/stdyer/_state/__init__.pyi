from ._codec import decode, encode
from ._files import read_arrays, replacing, write_arrays
from ._migrations import current
from ._parts import decode_patterns, decode_tree

__all__ = ["current", "decode", "decode_patterns", "decode_tree", "encode", "read_arrays", "replacing", "write_arrays"]
