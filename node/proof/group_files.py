"""How groups become the file that travels, and back. Arrow is imported only when it is used."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from node.protocol.run import Recipe

if TYPE_CHECKING:
    from node.proof.rollouts import Group


class GroupFiles:
    """Writes and reads a run's Parquet files. The simulator has one whose groups have no tokens."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def write(self, groups: Sequence["Group"]) -> bytes:
        from node.proof.rollouts import write_groups

        return write_groups(groups)

    def read(self, file: bytes, slots: Sequence[int], is_trusted: bool = False) -> list["Group"]:
        """Raises `Refused` unless the file holds whole groups for exactly these slots."""
        from node.proof.rollouts import read_groups

        return read_groups(file, slots, self.recipe, is_trusted=is_trusted)
