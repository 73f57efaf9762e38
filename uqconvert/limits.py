"""Bounds on input, set well above real use. Input past them is refused before memory is allocated."""

MAX_MANIFEST_BYTES = 16 * 2**20
MAX_MANIFEST_DEPTH = 32
MAX_IMAGE_PIXELS = 200_000_000
MAX_MEMBERS = 1024
MAX_PROBE_ELEMENTS = 2**27
MAX_IMAGE_VALUES = 4 * MAX_IMAGE_PIXELS
MAX_UNPACKED_ARRAY_BYTES = 2**33
