"""More of each kind of fault in `tests/cases/rewards`. The right values are model-labelled."""

import itertools
from contextlib import closing

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from node.rewards.grading import Graders

# A gold, then after == the answers that earn it, and after != those that do not. Parted by ¦.
BOXED = r"""
3.2\times10^{-27} == 3.2e-27 ¦ 32\cdot 10^{-28} != 3.3\times10^{-27} ¦ 0 ¦ 3.2\times10^{-28}
\frac{1}{2004!} != \frac{1}{2005!} ¦ 0
2^{-100} == \frac{1}{2^{100}} != 2^{-101}
10^{30} != 10^{30}+1 ¦ 10^{30}+0.5
(0.0000001, 2) == (10^{-7}, 2) != (0.0000002, 2)
0.0000001x != 0.0000002x
\frac{1}{3} == 0.333333 ¦ 0.3333333333333333 != 0.33 ¦ 0.333334
0.1234567 == \frac{1234567}{10000000} != 0.1234568 ¦ 0.12345671
\sqrt{2} == 1.41421 ¦ √2 ¦ sqrt(2) ¦ 2^{1/2} != 1.41422 ¦ -\sqrt2
1234567 == 1\,234\,567 ¦ 1{,}234{,}567 ¦ 1,\!234,\!567 ¦ 1 234 567 ¦ \$1,234,567.00 != 802
6 == 2(3) ¦ (2)(3) ¦ 2\sqrt{9} ¦ x = 6 ¦ 06 ¦ 6.0 != 2 3 ¦ 2(4) ¦ 6t ¦ 6m ¦ 6i ¦ 6! ¦ 6_8 ¦ 6\pi
6 == 6\text{ apples} ¦ 6 \mathrm{~cm}^2 != 6\text{ or more} ¦ 6\text{ thousand} ¦ 6\text{ tenths}
6 != \pm 6 ¦ x > 6 ¦ 6, 7 ¦ (6, 6) ¦ 6\text{i} ¦ 6 squared ¦ \text{not } 6 ¦ 6 + \ldots ¦ 5 \text{ or } 6
-2.5 == -2\frac{1}{2} ¦ -2 1/2 ¦ -2½ ¦ -\dfrac52 != -1.5 ¦ -1
5000000 == 5\text{ million} ¦ 5 million dollars ¦ 5e6 != 5\text{ billion}
5 million == 5,000,000 != 5
3\text{ m/s} == 3 ¦ 3 \text{ meters per second} != 3\text{ km/s} ¦ 3\text{ s/m} ¦ 3\text{ m}
8\text{ cm}^2 == 8 \text{ square centimeters} ¦ 8 cm² != 8\text{ cm} ¦ 8\text{ cm}^3
2\text{ mW} != 2\text{ MW}
\$4 == 4 ¦ 4 dollars != 4 cents ¦ €4
30^\circ == 30 ¦ 30 degrees ¦ 30^{\circ} != 30\text{ radians}
20^\circ C != 20^\circ F
40\% == 0.4 ¦ 40 ¦ 40 percent != 0.4\% ¦ 4
7:05 == 07:05 ¦ 7:05 a.m. != 14:10 ¦ 1.4 ¦ 7:50
1:15 p.m. == 13:15 ¦ 1:15 PM ¦ 1:15\text{ pm} != 1:15 a.m.
1:2:3 == 2:4:6 != 1:3:2 ¦ 1:6
204_5 == 204_{5} ¦ 204 != 204_6 ¦ 240_5
\text{east} == East ¦ \textbf{east} != seat ¦ \text{west}
Mrs. Hilt == \text{Mrs. Hilt} != Mr. Hilt
C, A, B == C,A,B != A, B, C
C == (C) ¦ \text{C} ¦ C. iron ¦ \textbf{(C) } 4 != B ¦ (C) or (D) ¦ C, D ¦ C + 1 ¦ (B) C
(1, 2) == \left(1,2\right) != (2, 1) ¦ [1, 2] ¦ 2, 1
(4, 1) != (5, 1) ¦ (1, 4)
1, 1, 2 == 2, 1, 1 != 1, 2
5 \text{ cm}, 3 \text{ kg} == 5, 3 != 5 \text{ kg}, 3 \text{ cm}
x = 1, y = 2 == y = 2, x = 1 != x = 2, y = 1
1 \pm \sqrt{2} == 1+\sqrt2, 1-\sqrt2 != 1+\sqrt2
\{x \mid x > 2\} == x > 2 ¦ (2, \infty) ¦ 2 < x != \{x \mid x > 3\} ¦ x \ge 2 ¦ 2
(-\infty, 0) \cup (1, \infty) == (1, \infty) \cup (-\infty, 0) != (-\infty, 0] \cup (1, \infty)
y = 2x + 1 == 2y = 4x + 2 ¦ 2x+1 != y = 2x - 1
x^2 + 1 = 0 != x^2 + 2 = 0 ¦ 1 = 2
R + r == r + R != 2r
2t == 2 t != 2
2e-1 == 2e - 1 != 0.2
6.02E23 == 6.02 \times 10^{23} != 6.02
np.arcsin(10/13) == \arcsin\frac{10}{13}
\frac{1}{6} == 0.1\overline{6} != 0.\overline{16}
12 (marbles) == 12 ¦ 12 marbles ¦ 12\text{ marble} != 12 apples ¦ 13
5 (cats); 3 (dogs) == 5, 3 != 5
\begin{pmatrix} 1/2 \\ 2 \end{pmatrix} == \begin{bmatrix} 0.5 \\ 2 \end{bmatrix} != \begin{pmatrix} 2 \\ 0.5 \end{pmatrix}
"""  # noqa: E501
WRITTEN = r"""
41 == So $6 \cdot 7 = 42$. **Answer:** 41 ¦ $x = 42$, so #### 41 ¦ The answer is 41, since 42 - 1.
41 == \boxed{42} <answer>41</answer> ¦ <answer>$\boxed{41}$</answer> ¦ $\boxed 41$ ¦ $a=42$. We get 41.
41 == It costs $5 and then $41. ¦ Answer: 40 + 1 = 41 ¦ The final answer is \(41\). ¦ **41**
41 != <answer>40</answer> <answer>41</answer> ¦ \boxed{41} No. Answer: 40 ¦ It is 41 million.
41 != Answer: $41$ or $40$ ¦ 41 or 40 ¦ It is 3:41. ¦ It is 41e3. ¦ It is 2^41. ¦ It is 41x. ¦ -41
41 != It is 41/2. ¦ It is 0.41 ¦ It is 1,041. ¦ We had 41. The answer is unknown.
41 != Answer: 41\sqrt{2} ¦ Answer: x > 41 ¦ Answer: (41, 4) ¦ Answer: (4, 41) ¦ Answer: 41 + x ¦ x - 41
41 != Answer: \frac{x}{41} ¦ Answer: \sqrt{41} ¦ It is not 41. ¦ It is more than 41.
41 != Answer: sqrt(41) ¦ Answer: 41 \pi ¦ Answer: 41 tenths ¦ Answer: [41, 50) ¦ Answer: 41(2) ¦ 41i
41 != Answer: 41 x^2 ¦ Answer: 41 pi ¦ Answer: log 41 ¦ It is negative 41.
41 == Answer: 84 / 2 = 42 at first.⏎One less is 41. ¦ Answer: 41⏎Check: 41 + 1 = 42
41 != Answer: B, not 41 ¦ Answer: 40⏎Or was it 41? ¦ Answer: none⏎It is not 41.
41 == Mary's spending is a credit of $100 for the past week, so the total she is paying is the $100 she spent.⏎⏎On Tuesday, she paid $41 of it. So,
41 == It is $41/year. ¦ She has €50 - €9 = €41 left. ¦ So 82 hats / 2 = 41 M&Ms.
41 == The answer is:⏎$$⏎41⏎$$ ¦ **Final Answer**⏎\[⏎40 + 1⏎\] ¦ #### 3. Add them⏎We get 41.
5 cm == It is 5 cm long. != It is 5 km long.
B == The answer is (B). ¦ B ¦ **Answer: B** ¦ B. glass != Answer: A or B ¦ Because of A.
Yes == yes. ¦ Yes, since 7 is prime. != No ¦ Yes or no ¦ Yes, or no.
2, -2 == The roots are 2 and -2. != The root is 2.
"""  # noqa: E501


def rows(table, wrap):
    for line in table.strip().splitlines():
        line, _, wrong = line.replace("⏎", "\n").partition(" != ")
        gold, _, right = line.partition(" == ")
        for answers, reward in ((right, 1), (wrong, 0)):
            yield from ((gold, wrap % each, reward) for each in answers.split(" ¦ ") if each)


@pytest.fixture(scope="module")
def grade():
    with closing(Graders()) as graders:
        yield lambda text, gold: graders.grade("math", [text], gold)[0]


@pytest.mark.parametrize(
    ("gold", "text", "reward"), [*rows(BOXED, r"\boxed{%s}"), *rows(WRITTEN, "%s")]
)
def test_an_answer_earns_its_gold_and_no_other(grade, gold, text, reward):
    assert grade(text, gold) == reward


DIGITS = st.integers(1, 10**12).map(lambda n: f"{n}{n % 9 + 1}")
PARTS = {
    "digits": DIGITS,
    "exponent": st.integers(-60, 60),
    "sign": st.sampled_from(["", "-"]),
    "unit": st.sampled_from(["cm", "km", "m", "kg", "g", "hours", "minutes", "million", "cents"]),
    "order": st.sampled_from(["".join(each) for each in itertools.permutations("123")]),
}
# Each way to write an answer, after the parts that it shows.
SHAPES = [
    ("digits sign", "{sign}{digits}"),
    ("digits sign", "{sign}0.00000000{digits}"),
    ("digits sign", r"{sign}\frac{{1}}{{{digits}}}"),
    ("digits sign", r"{sign}\sqrt{{{digits}}}"),
    ("digits sign", r"{sign}3.{digits}\%"),
    ("digits sign exponent", r"{sign}1.{digits} \times 10^{{{exponent}}}"),
    ("digits sign exponent", "{sign}1.{digits}e{exponent}"),
    ("digits sign exponent", "{sign}{digits} x^{{{exponent}}}"),
    ("exponent", r"\frac{{1}}{{7^{{{exponent}}}}}"),
    ("digits sign unit", r"{sign}{digits}\text{{ {unit}}}"),
    ("digits sign unit", "{sign}{digits} {unit}"),
    ("digits sign", r"({sign}0.0000000{digits}, \infty)"),
    ("digits sign", r"\{{x | {sign}{digits} \le x < 10^{{20}}\}}"),
    ("digits order", "({order[0]}, {order[1]}, {order[2]}.{digits})"),
    ("order", "{order[0]}:{order[1]}:{order[2]}"),
    ("order", "{order[0]}:{order[1]}{order[2]}"),
    ("order", "{order}_7"),
    ("order", "{letters}"),
    ("order", r"\begin{{pmatrix}} {order[0]} \\ {order[1]} \\ {order[2]} \end{{pmatrix}}"),
]
FRAMES = [r"So \boxed{%s}.", "<answer>%s</answer>", "Answer: $%s$", "Answer: %s", "We get $%s$."]


@settings(max_examples=400)
@given(st.fixed_dictionaries(PARTS), st.sampled_from(SHAPES), st.sampled_from(FRAMES), st.data())
def test_a_changed_answer_never_scores_1(grade, parts, shape, frame, data):
    def written(parts):
        return shape[1].format(**parts, letters=parts["order"].translate({49: 65, 50: 66, 51: 67}))

    name = data.draw(st.sampled_from(shape[0].split()))
    last_digit = st.sampled_from("123456789").map(lambda digit: parts["digits"][:-1] + digit)
    other = data.draw(PARTS[name] | last_digit if name == "digits" else PARTS[name])
    assume(other != parts[name])
    gold = written(parts)
    assert grade(frame % gold, gold) == 1
    if (
        shape[1] != "{sign}{digits}" and "unit" not in shape[0] and parts["exponent"]
    ):  # Nor does a part of it.
        assert grade(frame % gold, parts["digits"]) == 0
    assert grade(frame % written(parts | {name: other}), gold) == 0


PIECES = r"""the amount of apples is , . : ; ( ) [ ] { } $ $$ \( \) \[ \] = + - / ^ _ | % \%
0 3 12 4.5 1,000 3:45 x e cm million or and Answer: <answer> </answer>
\boxed{ \text{ \frac{ \sqrt \overline{"""
TEXTS = st.lists(st.sampled_from([*PIECES.split(), *"   \n"]), max_size=40)


@settings(max_examples=300)
@given(
    TEXTS, st.sampled_from(["", " "]), st.sampled_from(["7", "7 cm", "(7, 1)", "7:30", "J", "7x"])
)
def test_any_text_gets_a_reward_in_time(grade, pieces, between, gold):
    assert grade(between.join(pieces), gold) in (0, 1)
