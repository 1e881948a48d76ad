"""Whether a final answer equals the gold one. Runs in a child.

math-verify judges the mathematics. This adds what it would drop or misread: letters, words, times,
bases, ratios and units. It also makes its comparison of numbers exact.
"""

import re
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from math_verify import grader, verify

from node.rewards.answers import ALTERNATIVE, boxed_values
from node.rewards.math.confinement import confine, cpu_limit
from node.rewards.math.extraction import readings
from node.rewards.math.notation import CHOICE, as_latex, number_and_unit, tidied, without_markup

# A longer value is right only if it is the gold, letter for letter.
_LONGEST = 1000
# No model will hit on a longer phrase.
_MOST_WORDS = 5
# A decimal stands for a number that has no end if it gives this many digits. A float has the most.
_FEWEST_DIGITS = 6
_MOST_DIGITS = 15
_NORMALISING = NormalizationConfig(malformed_operators=True, nits=True, boxed="none")
_SEPARATOR = r",? *(?:\\text\{ *(?:and|or) *\}|\b(?:and|or)\b)|[,;]"
_TIME = r"([01]?\d|2[0-4])((?::[0-5]\d){1,2})"
_BASE = r"\(?(-?[\dA-F.]*\d[\dA-F]*)\)?_\{?(\d+)\}?"


class MathChecker:
    """The math grader. A call that takes more than `seconds` of CPU time ends the process."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        grader.sympy_numeric_eq = _same_number
        grader.sympy_symbolic_eq = _same_expression
        grader.sympy_solve_and_compare = _same_relation
        confine(_grade)

    def grade(self, completion: str, answer: str) -> float:
        with cpu_limit(self._seconds):
            return _grade(completion, answer)

    def can_read(self, answer: str) -> bool:
        with cpu_limit(self._seconds):
            return any(all(map(_can_read, _split(gold, _SEPARATOR))) for gold in _golds(answer))


def _grade(completion: str, answer: str) -> float:
    def is_right(value: str) -> bool:
        return any(_same(gold, tidied(value)) for gold in _golds(answer))

    # Several values are an answer only if all are right, or if they are its parts.
    return float(
        any(
            all(map(is_right, values)) or (len(values) > 1 and is_right(" , ".join(values)))
            for values in filter(None, readings(completion))
        )
    )


def _golds(answer: str) -> list[str]:
    return [tidied(", ".join(boxed_values(each)) or each) for each in answer.split(ALTERNATIVE)]


def _can_read(gold: str) -> bool:
    plain = without_markup(gold)
    number, _ = number_and_unit(gold)
    if _is_words(plain) or re.fullmatch(rf"{CHOICE}|{_TIME}|{_BASE}", number):
        return len(plain.split()) <= _MOST_WORDS
    return len(gold) <= _LONGEST and _parsed(number) is not None


def _same(gold: str, given: str) -> bool:
    if gold == given or not given or max(len(gold), len(given)) > _LONGEST:
        return bool(given) and gold == given
    plain, said = without_markup(gold), without_markup(given)
    if letter := re.fullmatch(r"\(?([A-J])\)?", plain):
        others = re.findall(r"\(([A-J])\)|(?:^|,|\bor|\band) ([A-J])\b|\b([A-J])[.)] ", said[2:])
        chosen = re.match(CHOICE, said)
        return chosen is not None and {letter[1]} == {chosen[1], *map("".join, others)}
    parts = _split(gold, _SEPARATOR)
    if len(parts) > 1:
        offered = _split(given, _SEPARATOR)
        if len(offered) > 1:
            return _same_parts(parts, offered)
    if _is_words(plain) or _is_words(said):
        return re.sub(r"[ .]", "", plain).lower() == re.sub(r"[ .]", "", said).lower()
    gold, unit = number_and_unit(gold)
    given, given_unit = number_and_unit(given)
    if re.fullmatch(_TIME, gold):
        return _same_time(gold, unit, given, given_unit)
    if unit and given_unit and unit != given_unit:
        return False
    shares = [f"({n})/100" if u == ("%",) else n for n, u in ((gold, unit), (given, given_unit))]
    return _same_value(gold, given) or (shares != [gold, given] and _same_value(*shares))


def _same_parts(parts: list[str], offered: list[str]) -> bool:
    """Solutions come in any order. Letters or names that are not sorted are an order themselves."""
    names = [without_markup(each) for each in parts]
    if all(re.fullmatch("[A-Z][a-z]*", name) for name in names) and names != sorted(names):
        return len(parts) == len(offered) and all(map(_same, parts, offered))
    for part in parts:
        match = next((each for each in offered if _same(part, each)), None)
        if match is None:
            return False
        offered.remove(match)
    return not offered


def _is_words(text: str) -> bool:
    """As a product, the letters of a word could come in any order."""
    is_letters = re.fullmatch(r"[^\W\d_]+(?:[ .']+[^\W\d_]+)*", text)
    return bool(is_letters and re.search(r"\w{3}|[A-Z]\w|^no$", text))


def _same_time(gold: str, half: tuple[str, ...], given: str, given_half: tuple[str, ...]) -> bool:
    def reading(time: str, half: tuple[str, ...]) -> tuple[int, str]:
        hour, _, rest = time.partition(":")
        if half == ("am",):
            return int(hour) % 12, rest
        if half == ("pm",):
            return int(hour) % 12 + 12, rest
        return int(hour), rest

    if not re.fullmatch(_TIME, given) or (half and given_half and half != given_half):
        return False
    is_written_alike = reading(gold, ()) == reading(given, ())
    return is_written_alike or reading(gold, half) == reading(given, given_half)


def _same_value(gold: str, given: str) -> bool:
    if gold.replace(" ", "") == given.replace(" ", "") and not re.search(r"\d \d", gold + given):
        return True
    based, given_based = (re.fullmatch(_BASE, each) for each in (gold, given))
    if based:  # A base may be left out, as a unit may.
        return based.groups() == given_based.groups() if given_based else based[1] == given
    terms, given_terms = _split(gold, ":"), _split(given, ":")
    if len(terms) > 2 or len(given_terms) > 2:
        ratios = ([f"({each})/({side[0]})" for each in side[1:]] for side in (terms, given_terms))
        return len(terms) == len(given_terms) and all(map(_same_value, *ratios))
    if len(terms) == 1 and re.fullmatch(_TIME, given):
        return False
    value = _parsed(given)
    if value is None:
        return False
    return bool(verify(_parsed(gold), value, allow_set_relation_comp=True, timeout_seconds=None))


def _split(value: str, separator: str) -> list[str]:
    """Split at each separator at which no bracket is open."""
    parts = []
    depth = start = 0
    for found in re.finditer(rf"({separator})|([(\[{{]|\\langle)|[)\]}}]|\\rangle", value):
        if found[1] is None:
            depth += 1 if found[2] else -1
        elif not depth:
            parts.append(value[start : found.start()])
            start = found.end()
    return [tidied(each) for each in (*parts, value[start:])]


class _Parser(_Latex2Sympy):  # type: ignore[misc]
    def convert_postfix_list(self, factors: list[Any], first: int = 0) -> Any:
        """Its own takes any two numbers side by side for a mixed fraction, and adds them."""
        if first + 1 < len(factors):
            number = self.convert_postfix(factors[first])
            if isinstance(number, sympy.Integer):
                return self.mul_flat(number, self.convert_postfix_list(factors, first + 1))
        return super().convert_postfix_list(factors, first)


@lru_cache(64)
def _parsed(value: str) -> Any:
    """None if it cannot be read, or if the parser would pass over a part of it."""
    latex = normalize_latex(as_latex(value), _NORMALISING)
    if re.search(r"(?<![\d_^])\d+ +\d|\d\)?_", latex) or re.search(r"\\[lc]?dots", value):
        return None
    # It would take seconds over a sentence, to make a product of its letters.
    if re.search(r"(?<![\\a-zA-Z{])(?:[a-zA-Z]{4}|[a-zA-Z]{2,} [a-zA-Z]{2})|[.?] ", latex):
        return None
    is_real = not grader.should_treat_as_complex(latex)
    with suppress(Exception):  # The parser raises just that.
        return _Parser(None, is_real, False, ConversionConfig(lowercase_symbols=False)).parse(latex)
    return None


def _exact(value: Any) -> Any:
    floats = {each: Decimal(str(each)) for each in value.atoms(sympy.Float)}
    return value.xreplace({f: sympy.Rational(*d.as_integer_ratio()) for f, d in floats.items()})


def _same_number(gold: Any, given: Any, *_: object) -> bool:
    """In place of math-verify's, in which all numbers below a millionth are equal."""
    if isinstance(gold, sympy.MatrixBase) and isinstance(given, sympy.MatrixBase):
        return gold.shape == given.shape and all(
            _same_number(*pair) or _same_expression(*pair) for pair in zip(gold, given, strict=True)
        )
    if not all(isinstance(each, sympy.Expr) and each.is_number for each in (gold, given)):
        return False
    exact = [_exact(each).doit() for each in (gold, given)]
    if exact[0] == exact[1]:
        return True
    for decimal, other, written in ((*exact, gold), (*exact[::-1], given)):
        if decimal.is_Rational and written.has(sympy.Float) and _ends(decimal) and not _ends(other):
            digits = len(Decimal(str(decimal.evalf(50))).normalize().as_tuple().digits)
            if digits >= _FEWEST_DIGITS and other.is_real:
                shown = f".{min(digits, _MOST_DIGITS) - 1}e"
                return len({format(Decimal(str(n.evalf(50))), shown) for n in exact}) == 1
    return bool((exact[0] - exact[1]).equals(0))


def _ends(number: Any) -> bool:
    """Whether it has a last decimal place."""
    return bool(number.is_Rational) and pow(10, number.q.bit_length(), number.q) == 0


def _same_expression(gold: Any, given: Any) -> bool:
    difference = sympy.simplify(_exact(gold) - _exact(given))
    is_matrix = isinstance(difference, sympy.MatrixBase)
    return bool(difference.is_zero_matrix if is_matrix else difference.is_zero)


def _same_relation(gold: Any, given: Any, *_: object) -> bool:
    """One must be a multiple of the other. Comparing solutions makes all that have none equal."""
    factor = sympy.simplify(_exact(gold.lhs - gold.rhs) / _exact(given.lhs - given.rhs))
    if not (gold.free_symbols and factor.is_number and factor.is_nonzero):
        return False
    return type(given) is type(gold if factor.is_positive else gold.reversed)
