"""Finding the final answer in a completion."""

import re

#: Separates the gold answers of a math task, any one of which is right.
ALTERNATIVE = "\x1f"
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_FENCE = re.compile(r"```([\w+-]*)[ \t]*\r?\n(.*?)```", re.DOTALL)


def after_thinking(completion: str) -> str:
    """Empty if the thinking never ends."""
    answer = completion.rpartition("</think>")[2]
    return "" if "<think>" in answer else answer


def boxes(text: str) -> list[str]:
    """The contents of each closed box."""
    found, end = [], 0
    while opening := _BOX.search(text, end):
        depth, end = 1, opening.end()
        for brace in re.finditer(r"\\.|[{}]", text[end:]):
            if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
                found.append(text[end : end + brace.start()])
                end += brace.end()
                break
        else:
            break
    return found


def program(text: str) -> str:
    """The last Python fence, or else the last plain one, or else the text itself."""
    fences = _FENCE.findall(text)
    for languages in (("python", "python3", "py"), ("",)):
        if codes := [code for language, code in fences if language.lower() in languages]:
            return str(codes[-1])
    return text
