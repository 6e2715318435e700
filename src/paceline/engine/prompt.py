"""A prompt as the context holds it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from paceline.native.arrays import Tokens

if TYPE_CHECKING:
    from paceline.native.projector import Piece


class Placed(NamedTuple):
    """A piece of a medium, and its first cell."""

    start: int
    piece: "Piece"

    @property
    def end(self) -> int:
        return self.start + self.piece.cells


class Cells(NamedTuple):
    """`native.cells` tells how media stand among the ids."""

    ids: Tokens
    media: Sequence[Placed] = ()
