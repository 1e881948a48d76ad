"""Which part of a completion is its final answer. The gold has no say in that."""

import re

from node.rewards.answers import after_thinking, boxed_values
from node.rewards.math.notation import CHOICE, MEASURES, in_ascii

# Of an answer that is not marked, only this many last characters are searched.
_TAIL = 2000
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.I | re.S)
_MARK = re.compile(
    r"(?:\b(?i:answer)(?:\**\s*:|(?: to [\w ]{1,30})? is\b:?|\**[ \t]*\n)|^A:|####(?! *\d+\. \w))"
    r"[\s*]*(.+)",
    re.M,
)
_DIGITS = r"(?:\d{1,3}(?:[, ]\d{3}(?!\d))+|\d+|(?=\.\d))(?:[.,:/]\d+)*(?:[eE][-+]?\d+|_\d+)?"
_TERM = rf"\(*-?(?:\\?\$|[€£])?-?{_DIGITS}(?: \d+/\d+)?(?:\^\{{-?\d+\}}|!(?=\S))?\)*"
_VALUE = re.compile(
    r"\$\$(?P<a>[^$]+)\$\$|\\\[(?P<b>.+?)\\\]|\\\((?P<c>.+?)\\\)"
    # Between two prices there are words, or a space comes before the second's dollar sign.
    r"|(?<![\\\d])\$(?P<d>(?:\\\$|[^$\n])*[^$\s\\])\$(?!\d)"
    r"|(?P<e>-?\\d?frac\{\d+\}\{\d+\})"
    rf"|(?<![\w^.])(?P<f>{_TERM}(?: ?(?:[-+*/=^x]|\\times) ?{_TERM})*[a-z]*)",
    re.S,
)
_UNIT = re.compile(
    rf"(?: ?(?:%|\^\\circ|(?:{MEASURES})\b(?![&-])(?:\^\{{?\d\}}?)?)"
    r"|/[a-z]{3,}|(?<=[a-z])/[a-z]+)*",
    re.I,
)
_OR = re.compile(r"[\s,*(]*or\s+(?:maybe |perhaps |possibly |else )?[\s*]*", re.I)
_AND = re.compile(r"\s*(?:,|,?\s*and)\s+")
# With one of these beside it, a number is only a part of what is said.
_BEFORE = re.compile(
    r"(?:[-+/^_{\[|]|\w\(|[\w)] ?\*|(?<!>)[<>]|[(\[][^)\]]*,|\\[a-z]+"
    r"|\b(?:not|than|least|most|minus|negative|sqrt|log|ln|sin|cos|tan))\s*$"
)
_AFTER = re.compile(
    r"[ \t]*(?:[-+/*] ?[\w\\(]|[<>{}^_|]|\\[a-z,]|(?:[b-z]|pi|sqrt|log|ln|sin|cos|tan)\b(?!-))"
    r"|[(!]\S|, ?[^\s)]*\s?[)\]]"
)
_YES_OR_NO = re.compile(r"\b(?:yes|no|true|false)\b", re.I)


def readings(completion: str) -> list[list[str]]:
    """The final answer as it stands, and then as the value within it, if it is a sentence.

    A reading has several values if the answer has several parts, or hedges.
    """
    text = after_thinking(completion)
    if tagged := [each.strip() for each in _TAG.findall(text)]:
        if len({*tagged}) > 1:
            return [tagged]
        text = tagged[0]
    boxed = boxed_values(text)
    tail = in_ascii(text[max(0, len(text) - _TAIL, text.rfind("\\boxed")) :]).strip()
    marks = list(_MARK.finditer(tail))
    mark = marks[-1] if marks else None
    whole = mark[1].strip(" *") if mark else tail
    if boxed:  # A number that is marked after the last box takes it back, or repeats it.
        has_later_number = mark and re.fullmatch(rf"{_TERM}\.?", whole)
        return [[*boxed, whole] if has_later_number else boxed]
    opening = re.match(r"\W*(yes|no|true|false)\**[,.!]", whole, re.I)
    if opening and len({word.lower() for word in _YES_OR_NO.findall(whole)}) == 1:
        return [[opening[1]]]
    if re.match(CHOICE, whole):
        return [[whole]]
    if mark and (mark.end() == len(tail) or (_VALUE.match(whole) and "=" not in whole)):
        return [[whole], _values_in(whole, is_marked=True)]
    if mark and re.fullmatch(r"[^\W\d]+(?:[ .']+[^\W\d]+){,2}\.?", whole):
        return [[whole]]
    # A mark may also just open the working.
    return [[whole], _values_in(tail[mark.start(1) if mark else 0 :], is_marked=False)]


def _values_in(prose: str, is_marked: bool) -> list[str]:
    """The first after a mark, or else the last, with those that are offered beside it."""
    runs: list[list[str]] = []
    hedge = None
    end = 0
    last_line = prose.rfind("\n")
    for found in _VALUE.finditer(prose):
        unit = _UNIT.match(prose, found.end())
        assert unit
        between = prose[end : found.start()]
        end = unit.end()
        value = found[found.lastgroup or 0].strip()
        before = prose[max(0, found.start() - 80) : found.start()].rpartition("\n")[2]
        if found["f"] and "=" in value:  # A sum that is worked out.
            before = ""
            value = value.rpartition("=")[2].strip()
        if found["f"] and value.count("(") != value.count(")"):
            value = value.strip("()")
        if _BEFORE.search(before) or _AFTER.match(prose, end):
            value = ""
        is_listed = _AND.fullmatch(between) and re.match(r"\W*$|,|\s+(and|or)\b", prose[end:])
        if not (runs and (is_listed or _OR.fullmatch(between))):
            runs.append([])
        elif not is_listed and found.start() > last_line:
            hedge = runs[-1]
        runs[-1].append(value and value + unit[0])
    return hedge or (runs[0 if is_marked else -1] if runs else [])
