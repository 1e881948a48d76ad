"""Whether a completion's final answer equals the gold one, by math-verify."""

import logging

from math_verify import parse, verify

# Its own time-outs are off, which it warns of: they score 0 in silence. The caller kills instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)


class MathChecker:
    def __init__(self) -> None:
        self.grade(r"\boxed{\frac{1}{2}}", "0.5")  # The first call builds the LaTeX parser.

    def grade(self, completion: str, answer: str) -> float:
        gold = parse(
            answer if r"\boxed" in answer else rf"\boxed{{{answer}}}", parsing_timeout=None
        )
        given = parse(completion.rpartition("</think>")[2], parsing_timeout=None)
        return float(verify(gold, given, timeout_seconds=None))
