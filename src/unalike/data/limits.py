"""Size limits on input data."""

from unalike.errors import InputError

MAX_ROW_COUNT = 20_000_000
MAX_COLUMN_COUNT = 100_000
#: The limit on table cells or array elements, which is 8 GB in float32.
MAX_VALUE_COUNT = 2_000_000_000
#: The limit on the decompressed size of a text file.
MAX_TEXT_BYTES = 4_000_000_000
MAX_CLASS_COUNT = 10_000
#: The limit on the decompressed XML of a workbook, which is slow to parse.
MAX_WORKBOOK_BYTES = 1_000_000_000
#: The limit on the temporary file that stores decoded images during training.
MAX_DECODED_BYTES = 50_000_000_000


def check_limit(source: object, unit: str, count: int, limit: int) -> None:
    """Raise `InputError` if `count`, the size of `source` measured in `unit`, exceeds `limit`."""
    if count > limit:
        raise InputError(f"{source} is too large: {count:,} {unit} exceed the limit of {limit:,}.")
