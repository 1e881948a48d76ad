"""Prompts that a data set has already put through a chat template."""

import re

from node.environments.marks import TAG
from node.errors import UserError
from node.runtime.logs import warn_once
from trainer.tasks.chat.template import QUESTION, ChatTemplate, user
from trainer.tasks.problem import Problem

# How the best-known templates begin, and how they then turn to the model.
_ANY_TEMPLATE = re.compile(
    r"(?s)(?:<s>\s*)?(?:<[|\uff5c]|<bos>|<start_of_turn>|\[INST\]).*"
    r"(?:(?i:assistant)|\[/INST\]|>model\b)"
)


def as_templated(problem: Problem, template: ChatTemplate) -> tuple[str, str] | None:
    """If the model's own template made it: its text up to the question's end, and the rest."""
    text = problem.question
    if not TAG.match(text):
        return None
    header = template.header.strip()
    if not (TAG.search(header) and header in text):
        if _ANY_TEMPLATE.match(text):
            warn_once(
                "the prompt seems to have been through another model's chat template, and now goes "
                "through this one's too; give its messages, or set chat = false",
                problem.place,
            )
        return None
    if problem.history or template.options or problem.tools != "[]":
        raise UserError(
            f"{problem.place}: the prompt has been through the chat template already, so no system "
            "prompt, tools or options can be added; give its messages instead"
        )
    usual_start, _, usual_end = template.render([user(QUESTION)]).rpartition(QUESTION)
    bos = template.tokenizer.bos_token
    if bos and usual_start.startswith(bos):
        text = bos + text.removeprefix(bos)
    place = text.rindex(header)
    start = text[:place]
    end = text[place:]
    if usual_end.lstrip().startswith(end):  # The blanks at a cell's end have been stripped.
        rest = usual_end.lstrip().removeprefix(end)
        end += rest[: len(rest) - len(rest.lstrip())]
    return start, end
