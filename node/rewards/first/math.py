"""Whether a completion's final answer equals the gold one, by math-verify. Runs in a child."""

import re
from typing import Any

from math_verify import parse, verify

from node.rewards.answers import ALTERNATIVE, after_thinking, boxes
from node.rewards.math.confinement import confine

_NUMBER = r"\\?\$?-?\d(?:[\d./]|,\d{3})*%?\$?"
_DOUBT = r"\s*,?\s*\bor\s+(?:maybe |perhaps |possibly |else )?"
# Without boxes: "3 or 4" anywhere in the last line, or "3, 4" at its end.
_HEDGE = re.compile(
    rf"(?:{_NUMBER}(?:{_DOUBT}|, +))*{_NUMBER}(?:{_DOUBT}{_NUMBER}|, +{_NUMBER}(?=\W*$))", re.I
)


class MathChecker:
    def __init__(self) -> None:
        confine(self.grade)

    def grade(self, completion: str, answer: str) -> float:
        text = after_thinking(completion)
        golds = [_boxed(each) for each in answer.split(ALTERNATIVE)]

        def is_right(given: Any) -> bool:
            return any(verify(gold, given, timeout_seconds=None) for gold in golds)

        if len(values := _values(text)) > 1:
            # Several values are an answer only if all are right, or if they are its parts.
            return float(
                all(map(is_right, map(_boxed, values))) or is_right(_boxed(", ".join(values)))
            )
        return float(is_right(_boxed(values[0]) if values else parse(text, parsing_timeout=None)))


def _values(text: str) -> list[str]:
    if boxed := [each.strip() for each in boxes(text) if each.strip()]:
        return list(dict.fromkeys(boxed))
    hedge = _HEDGE.search(text.strip().rpartition("\n")[2][-1000:])
    return [each.strip("\\$.") for each in re.findall(_NUMBER, hedge[0])] if hedge else []


def _boxed(value: str) -> Any:
    if not boxes(value):
        value = value.strip()
        value = rf"\boxed{{{value[1:-1] if re.fullmatch(r'[$][^$]+[$]', value) else value}}}"
    return parse(value, parsing_timeout=None)
