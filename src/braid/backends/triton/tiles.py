"""How much one program takes. The interpreter's time goes by the number of operations, so its tiles are large."""

from braid.backends.triton.kernels import IS_INTERPRETED, MIN_DOT_SIDE, padded

GPU_TILE_SIZE = 2**11
TILE_SIZE = 2**16 if IS_INTERPRETED else GPU_TILE_SIZE  # numbers that one program takes, where rows are short
TILE_COLUMNS = 256  # where a row is divided among programs
_MAX_GPU_TILE_ROWS = 16

FEW_DOT_ROWS = MIN_DOT_SIDE
_MANY_DOT_ROWS = 64


def rows_per_program(num_rows: int, width: int) -> int:
    """Returns the rows in a tile. On a GPU they depend on the width alone, so a new batch size compiles nothing."""
    most_rows = padded(num_rows) if IS_INTERPRETED else _MAX_GPU_TILE_ROWS
    return min(max(TILE_SIZE // width, 1), most_rows)


def dot_rows(num_rows: float) -> int:
    """Returns the rows in a tile of a `tl.dot` whose left side has about this many in all."""
    return FEW_DOT_ROWS if num_rows <= 2 * FEW_DOT_ROWS else _MANY_DOT_ROWS
