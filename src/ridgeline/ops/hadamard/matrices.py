"""The Hadamard matrices: `kron(core, H)`, with H in Sylvester's order and a core of 1, 12, 20 or 28 rows."""

from __future__ import annotations

from functools import cache

LARGEST_SIZE = 2**20
_ORDERS = (1, 12, 20, 28)
SIZES = tuple(sorted(order << power for order in _ORDERS for power in range(21) if order << power <= LARGEST_SIZE))

Matrix = tuple[tuple[int, ...], ...]

# The first rows of Williamson's four circulant matrices, and where each stands in his array, with its sign.
_CIRCULANTS = {20: ("+----", "+----", "++--+", "+-++-"), 28: ("+------", "++----+", "+-+--+-", "+--++--")}
_ARRAY = ((1, 2, 3, 4), (-2, 1, -4, 3), (-3, 4, 1, -2), (-4, -3, 2, 1))


def _williamson(order: int) -> Matrix:
    side = order // 4

    def entry(row: int, column: int) -> int:
        which = _ARRAY[row // side][column // side]
        return 1 if (_CIRCULANTS[order][abs(which) - 1][(column - row) % side] == "+") == (which > 0) else -1

    return tuple(tuple(entry(row, column) for column in range(order)) for row in range(order))


def _paley(prime: int) -> Matrix:
    """Paley's second construction."""
    squares = {number**2 % prime for number in range(prime)}

    def entry(row: int, column: int) -> int:
        (i, lower), (j, right) = divmod(row, 2), divmod(column, 2)
        if i == j:
            return -1 if lower or right else 1
        conference = 1 if 0 in (i, j) or (i - j) % prime in squares else -1
        return -conference if lower and right else conference

    return tuple(tuple(entry(row, column) for column in range(2 * prime + 2)) for row in range(2 * prime + 2))


@cache
def core(order: int, transposed: bool = False) -> Matrix:
    """Return the matrix that MLX and fast-hadamard-transform use. Those of 20 and 28 rows are not symmetric."""
    matrix = ((1,),) if order == 1 else _paley(5) if order == 12 else _williamson(order)
    return tuple(zip(*matrix, strict=True)) if transposed else matrix


def factors(size: int) -> tuple[int, int]:
    """Return the core's order and the power of two, of one of SIZES."""
    power = (size & -size).bit_length() - 1
    return (1, power) if size == 1 << power else (size >> power - 2, power - 2)
