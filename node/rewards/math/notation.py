"""The ways in which people write one value, brought to the one that math-verify reads rightly."""

import re
import unicodedata
from fractions import Fraction

_SIGNS = {
    **dict.fromkeys("\u2212\u2013", "-"),
    "\u00d7": r"\times ",
    "\u2044": "/",
    "·": r"\cdot ",
    "÷": r"\div ",
    "°": r"^\circ",
    "π": r"\pi ",
    "√": r"\sqrt",
    "∞": r"\infty ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "±": r"\pm ",
    "\u222a": r"\cup ",
}
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_FACTORS = {word: f"10^{{{power}}}" for word, power in _POWERS.items()} | {"dozen": "12"}
# The first of each is its name. Any other unit is its own name, in the singular.
_SPELLINGS = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre,
    in inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, oz ounce,
    lb lbs pound, ml mL milliliter millilitre, l L liter litre, gal gallon, ms millisecond,
    s sec second, min minute, h hr hrs hour, day, week, month, yr year, mph, dollar USD, cent,
    euro EUR, deg degree, rad radian, % percent, am AM, pm PM, sq square, cu cubic
"""
_UNITS = {word: each.split()[0] for each in _SPELLINGS.split(",") for word in each.split()}
# After a number these change it, or take it back, and so are no unit.
_NO_UNITS = (
    r"or|and|not|no|more|less|fewer|than|least|most|over|under|plus|minus|negative|times|squared|"
    r"cubed|factorial|pi|[ei]|hal(?:f|ves)|quarters?|thirds?|\w+(?<!mon|eng)ths?|quadrillions?"
)
#: The words that belong to a number in a sentence.
MEASURES = "|".join(
    [r"[ap]\.?m", r"squared|cubed|factorial|or (?:more|less)|m|g|halves|thirds|(?:ten|hundred)ths"]
    + [f"{word}s?" for word in (*_UNITS, *_FACTORS) if len(word) > 1 and word != "in"]
)
#: Opens an answer that picks one of several choices.
CHOICE = r"(?:(?i:option|choice) )?\(?([A-J])(?:\)|[.:,](?= )|\.?$)"
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}"
_NUMBER = r"-?[\d.,/]*\d"
_WORDS = r"[^\W\d_]++\.?(?:[ ./-]*+(?:[^\W\d]++\.?|\^\{?-?\d\}?)){0,5}"
_UNIT_AT_END = [
    re.compile(pattern)
    for pattern in (
        r"(.+?) *(\\?%|\^\{?\\circ\}?(?: ?[CF])?|\\degree)",
        rf"(.+?) *\\text\{{ *\(?((?!\^){_WORDS})\)? *\}}(\^\{{?-?\d\}}?)?",
        rf"({_NUMBER}) +\(((?=\w\w){_WORDS})\)",
        rf"({_NUMBER}) *((?:{MEASURES})(?<!\d[mg])\b(?:\^\{{?\d\}}?|/[a-z]+|\.)?)",
        rf"({_NUMBER}|.*[}}\d]) +((?=[A-Za-z]{{3}}){_WORDS})",
        rf"({_NUMBER})(/[a-z]{{3,}})",
        r"(\d+:\d\d) *([apAP]\.?[mM]\.?)",
    )
]


def in_ascii(text: str) -> str:
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda raised: f"^{{{raised[0]}}}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    return unicodedata.normalize("NFKC", text).translate(str.maketrans(_SIGNS))


def tidied(value: str) -> str:
    """The value without what only changes its looks."""
    value = re.sub(_TEXT, r"\\text{\1}", in_ascii(value))
    value = re.sub(r"\\(?:left|right|displaystyle)(?![a-z])|\\[()\[\]]|(?<!\\)\$", "", value)
    value = re.sub(r"(?<=\d)(?:\{,\}|,\\! *|\\[,!;: ] *|[ ~])(?=\d{3}(?!\d))", "", value)
    value = re.sub(r"(?<!\\)\\[,!;: ]|\\q?quad|~|\s", " ", value).strip("* ")
    value = re.sub(r"\\[dt]frac", r"\\frac", re.sub(" +", " ", value)).removesuffix(".").strip("* ")
    if whole := re.fullmatch(r"\\(?:text|boxed)\{([^{}]*)\}", value):
        return tidied(whole[1])
    # Elsewhere a comma may part two numbers.
    grouped = r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)"
    is_alone = not re.search(r"[\[(]\s*-?\d|\\\{", value)
    return re.sub(grouped, lambda digits: digits[0].replace(",", ""), value) if is_alone else value


def without_markup(value: str) -> str:
    return " ".join(re.sub(_TEXT, r" \1 ", value).split())


def number_and_unit(value: str) -> tuple[str, tuple[str, ...]]:
    """The unit's words have one spelling and order. A word such as million joins the number."""
    words = []
    if money := re.fullmatch(r"(-?)(\\\$|€|£) *(.+)", value):
        value = money[1] + money[3]
        words = [{"€": "euro", "£": "lb"}.get(money[2], "dollar")]
    while found := next(filter(None, (each.fullmatch(value) for each in _UNIT_AT_END)), None):
        unit = "".join(filter(None, found.groups()[1:])).replace(".", "").replace("/", " per ")
        more = re.findall(r"\^\{?-?\d|%|[^\W\d]+", re.sub(r"\^?\{?\\(circ|degree)", "deg ", unit))
        if any(re.fullmatch(_NO_UNITS, word, re.I) for word in more):
            break
        value = found[1].strip()
        words = more + words
    names = []
    for word in words:
        word = word.replace("{", "") if len(word) < 4 or "^" in word else word.lower()
        word = word if word in _UNITS or len(word) < 4 else word.removesuffix("s")
        if word in _FACTORS:
            value = rf"({value}) \cdot {_FACTORS[word]}"
        else:
            names.append({"^2": "sq", "^3": "cu"}.get(word) or _UNITS.get(word, word))
    return value, tuple(sorted(dict.fromkeys(names), key=lambda name: name in ("sq", "cu")))


def as_latex(value: str) -> str:
    value = re.sub(r"^\\\{ *[a-z] *(?:\\in *\\mathbb\{R\} *)?(?:\||:|\\mid)(.*)\\\}$", r"\1", value)
    value = re.sub(r"\b(?:np|math)\.", "", value).replace("**", "^")
    value = re.sub(r"\\?sqrt\(([^()]*)\)", r"\\sqrt{\1}", value)
    value = re.sub(r"(?<![\\a-z])(pi|(?:arc)?(?:sin|cos|tan)|ln|log|exp)\b", r"\\\1", value)
    value = re.sub(r"\\sqrt *(\d+)", r"\\sqrt{\1}", re.sub(r"\^ *(-?\d+)", r"^{\1}", value))
    # In 2e-1 the e may be Euler's. It is no exponent's if anything but a number stands there.
    scientific = r"(?<![\w.])(\d+\.\d*|\d+(?=E|e\+?\d|e-0|e-\d\d))[eE]\+?(-?)0*(\d+)(?![\w.])"
    value = re.sub(scientific, r"(\1 \\cdot 10^{\2\3})", value)
    value = re.sub(r"(?<=\d)\.(?![\d\\.])", "", value)
    value = re.sub(r"(\d*)\.(\d*)\\(?:overline|bar|dot) *\{?(\d+)\}?", _repeating, value)
    mixed = r"(?<![\w.^}])(\d+)(?: (\d+)/(\d+)| ?\\frac(?:\{(\d+)\}\{(\d+)\}|(\d)(\d)))(?![\d.^])"
    return re.sub(mixed, _mixed, value)


def _repeating(found: re.Match[str]) -> str:
    whole, fixed, period = found.groups()
    rest = Fraction(int(period), 10 ** len(fixed) * (10 ** len(period) - 1))
    number = Fraction(f"0{whole}.{fixed}0") + rest
    return rf"(\frac{{{number.numerator}}}{{{number.denominator}}})"


def _mixed(found: re.Match[str]) -> str:
    whole, above, below = filter(None, found.groups())
    return rf"({whole}+\frac{{{above}}}{{{below}}})" if int(above) < int(below) else found[0]
