"""Where a reply ends by its text. Both engines and the validator ask this one rule. No torch."""

from collections.abc import Callable, Sequence

#: Gives the text of some tokens, with the special ones.
Spell = Callable[[Sequence[int]], str]

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class StopStrings:
    """A reply ends with the token that completes one of these strings, and keeps that token.

    Only the reply is read, so a string that begins in the prompt does not count.
    """

    def __init__(self, strings: Sequence[str], spell: Spell) -> None:
        self._strings = strings
        self._spell = spell
        # A token has at least one byte, and a decoder may drop the space before the first.
        self._window = 1 + max(len(each.encode()) for each in strings)
        self._last_characters = {_PART_OF_A_CHARACTER, *(each[-1] for each in strings)}
        self._may_complete: dict[int, bool] = {}

    def end_of(self, tokens: Sequence[int], start: int = 0, seen: int = 0) -> int | None:
        """Where the reply that begins at `start` ends, if it does. It has not ended by `seen`."""
        for end in range(max(start, seen) + 1, len(tokens) + 1):
            if self._is_worth_a_look(tokens[end - 1]):
                text = self._spell(tokens[max(start, end - self._window) : end])
                if any(each in text for each in self._strings):
                    return end
        return None

    def _is_worth_a_look(self, token: int) -> bool:
        if token not in self._may_complete:
            text = self._spell([token, token])  # The second keeps its space.
            self._may_complete[token] = not self._last_characters.isdisjoint(text)
        return self._may_complete[token]
