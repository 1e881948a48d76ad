"""The marks in a completion."""

import re

#: Separates the gold answers of a math task, any one of which is right.
ALTERNATIVE = "\x1f"
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")


def after_thinking(completion: str) -> str:
    """What follows the thinking. It is empty if the thinking never ends."""
    answer = completion.rpartition("</think>")[2]
    return "" if "<think>" in answer else answer


def boxes(text: str) -> list[str]:
    """The contents of each closed box."""
    found = []
    end = 0
    while opening := _BOX.search(text, end):
        depth = 1
        end = opening.end()
        for brace in re.finditer(r"\\.|[{}]", text[end:]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                found.append(text[end : end + brace.start()])
                end += brace.end()
                break
        else:
            break
    return found


def boxed_values(text: str) -> list[str]:
    """Each boxed value, once. A box that holds only room to write in is a blank of the question."""
    braced = re.sub(r"\\boxed +([^\s{$]+)", r"\\boxed{\1}", text)
    found = (each.strip() for each in boxes(braced))
    blank = r"(?:\\phantom\{.*\}|\\q?quad|\\[ ,;]|[\s~?_])*"
    return list(dict.fromkeys(each for each in found if not re.fullmatch(blank, each)))
