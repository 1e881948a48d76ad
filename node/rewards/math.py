"""Whether a completion's final answer equals the gold one, by math-verify. Runs in a child."""

import ast
import logging
import re
import resource
from contextlib import suppress
from typing import Any, NoReturn

import math_verify.parser
import sympy
from math_verify import parse, verify
from sympy.parsing import sympy_parser

from node.protocol.fields import GiB
from node.rewards.answers import ALTERNATIVE, after_thinking, boxes

_MEMORY = 2 * GiB
_NUMBER = r"\\?\$?-?\d(?:[\d./]|,\d{3})*%?\$?"
_DOUBT = r"\s*,?\s*\bor\s+(?:maybe |perhaps |possibly |else )?"
# Without boxes: "3 or 4" anywhere in the last line, or "3, 4" at its end.
_HEDGE = re.compile(
    rf"(?:{_NUMBER}(?:{_DOUBT}|, +))*{_NUMBER}(?:{_DOUBT}{_NUMBER}|, +{_NUMBER}(?=\W*$))", re.I
)


class MathChecker:
    def __init__(self) -> None:
        # SymPy's parser ends in `eval`, and even `Number("1")` goes through it. This process gets
        # one that does not, and any other way there is shut.
        math_verify.parser.parse_expr = sympy_parser.parse_expr = _arithmetic
        sympy_parser.eval_expr = _refuse
        # Its own time-outs are off, which it warns of: they score 0 in silence. The caller kills.
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)
        self.grade(r"\boxed{\frac{1}{2}}", "0.5")  # The first call builds the LaTeX parser.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))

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


def _arithmetic(text: str, evaluate: bool = True, **_: object) -> Any:
    def build(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() as number):
                return sympy.Integer(number)
            case ast.Constant(value=float()):
                return sympy.Float(ast.get_source_segment(text.strip(), node))
            case ast.Name(id=name):
                return sympy.Symbol(name)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign):
                return -build(node.operand) if isinstance(sign, ast.USub) else build(node.operand)
            case ast.BinOp(op=ast.Add() | ast.Sub() as sign):
                right = -build(node.right) if isinstance(sign, ast.Sub) else build(node.right)
                return sympy.Add(build(node.left), right, evaluate=evaluate)
            case ast.BinOp(op=ast.Mult() | ast.Div() as sign):
                right = 1 / build(node.right) if isinstance(sign, ast.Div) else build(node.right)
                return sympy.Mul(build(node.left), right, evaluate=evaluate)
            case ast.BinOp(op=ast.Pow()):
                return sympy.Pow(build(node.left), build(node.right), evaluate=evaluate)
        raise ValueError("not plain arithmetic")

    return build(ast.parse(text.strip(), mode="eval").body)


def _refuse(*_: object) -> NoReturn:
    raise ValueError("a model's text is never evaluated")
