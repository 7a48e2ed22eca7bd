"""The ring's work: which calls a rank makes on each other rank's keys, and which rows travel.

This is arithmetic on positions alone, so both ends of a transfer arrive at the same rows.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from itertools import product

from ._layout import chunk_numbers

UNBOUNDED = -1


@dataclass(frozen=True)
class Block:
    """One call of the kernel, on rows of one rank's queries and of one rank's keys."""

    queries: range
    keys: range
    window: tuple[int, int] = (UNBOUNDED, UNBOUNDED)
    """Around the block's own diagonal, which ends in its bottom right corner."""
    starts: tuple[int, ...] | None = None
    """The bounds of its documents, if it has several."""
    is_diagonal: bool = False
    """Each query is in exactly one such block."""


@dataclass(frozen=True)
class Step:
    """A rank attends to the keys of the rank `distance` behind it."""

    distance: int
    blocks: list[Block]
    """Their keys count from the first that is borrowed."""
    borrowed: range
    """The rows that this rank needs of the one behind."""
    lent: range
    """The rows that the rank ahead needs of this one."""


@dataclass(frozen=True)
class Schedule:
    """Query `i` sees the keys of its document from `i - left` to `i + right`."""

    ranks: int
    queries: int
    """How many each rank holds; likewise `keys`. They differ only if every key is seen."""
    keys: int
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    starts: tuple[int, ...] | None = None

    def steps(self, rank: int) -> list[Step]:
        steps = [Step(0, self.blocks(rank, rank), range(self.keys), range(self.keys))]
        for distance in range(1, self.ranks):
            blocks = self.blocks(rank, (rank - distance) % self.ranks)
            borrowed = _keys_of(blocks)
            lent = _keys_of(self.blocks((rank + distance) % self.ranks, rank))
            blocks = [replace(block, keys=_moved(block.keys, -borrowed.start)) for block in blocks]
            steps.append(Step(distance, blocks, borrowed, lent))
        return steps

    def blocks(self, rank: int, owner: int) -> list[Block]:
        """What the queries of `rank` see of the keys of `owner`."""
        if self.starts is None and self.left == UNBOUNDED and self.right in (UNBOUNDED, 0):
            return [self._in_one_call(rank, owner)]
        blocks = []
        for (q_row, queries), (k_row, keys) in product(self._chunks(rank), self._chunks(owner)):
            block = self._diagonal(queries) if queries == keys else self._apart(queries, keys)
            if block.queries and block.keys:
                q_rows = _moved(block.queries, q_row - queries.start)
                k_rows = _moved(block.keys, k_row - keys.start)
                blocks.append(replace(block, queries=q_rows, keys=k_rows))
        return blocks

    def _in_one_call(self, rank: int, owner: int) -> Block:
        """The chunks of a higher rank lie between those of a lower one."""
        queries, keys, half = range(self.queries), range(self.keys), self.queries // 2
        if rank == owner:
            return Block(queries, keys, (UNBOUNDED, self.right), is_diagonal=True)
        if self.right == UNBOUNDED:
            return Block(queries, keys)
        return Block(queries, keys[:half]) if owner < rank else Block(queries[half:], keys)

    def _chunks(self, rank: int) -> list[tuple[int, range]]:
        """Each one's first row in the share, and its positions in the sequence."""
        size, numbers = self.queries // 2, chunk_numbers("ring", rank, self.ranks)
        return [(nth * size, _moved(range(size), at * size)) for nth, at in enumerate(numbers)]

    def _diagonal(self, chunk: range) -> Block:
        starts = self.starts or ()
        inside = starts[bisect_right(starts, chunk.start) : bisect_left(starts, chunk.stop)]
        bounds = (0, *(start - chunk.start for start in inside), len(chunk)) if inside else None
        return Block(chunk, chunk, (self.left, self.right), bounds, is_diagonal=True)

    def _apart(self, queries: range, keys: range) -> Block:
        if self.starts is not None:
            # Only the document in which the later chunk begins can reach into the earlier one.
            end = bisect_right(self.starts, max(queries.start, keys.start))
            queries, keys = (_within(x, *self.starts[end - 1 : end + 1]) for x in (queries, keys))
        tokens = self.ranks * self.keys
        left, right = (tokens if side == UNBOUNDED else side for side in (self.left, self.right))
        # Without the rows that see nothing and that nothing sees, the corner is within the window.
        keys = _within(keys, queries.start - left, queries.stop + right)
        queries = _within(queries, keys.start - right, keys.stop + left)
        corner = queries.stop - keys.stop
        left, right = left - corner, right + corner
        window = (
            left if left < len(keys) - 1 else UNBOUNDED,
            right if right < len(queries) - 1 else UNBOUNDED,
        )
        return Block(queries, keys, window)


def _keys_of(blocks: list[Block]) -> range:
    first = min((block.keys.start for block in blocks), default=0)
    return range(first, max((block.keys.stop for block in blocks), default=0))


def _moved(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def _within(rows: range, start: int, stop: int) -> range:
    return range(max(rows.start, start), min(rows.stop, stop))
