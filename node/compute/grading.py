"""From a group's tokens to the texts that `Rewards` takes, and to the rewards that it carries."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from node.environments.chat_codec import ChatCodec
from node.errors import UserError
from node.proof.rollouts import Completion, Group
from node.protocol.chat import Thinking
from node.protocol.run import MAX_REWARD, OWNER, Sampling
from node.protocol.tasks import Assignment, Task
from node.rewards.calling import TrainerState
from node.rewards.inputs import DecodedGroup, GradingSpec, grader_of
from node.rewards.rewards import Rewards
from node.rewards.thinking import opened_thinking
from node.runtime.watchdog import patiently, report_progress


def grading_tokenizer(folder: Path, sampling: Sampling) -> Tokenizer:
    """A policy's tokenizer.json. Its `decode` drops special tokens, but for the visible ones."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise UserError(f"{folder} lacks tokenizer.json")
    if not sampling.visible:
        return Tokenizer.from_file(str(path))
    written = json.loads(path.read_bytes())
    for token in written["added_tokens"]:
        if token["id"] in sampling.visible:
            token["special"] = False
    return Tokenizer.from_str(json.dumps(written))


def decode_group(
    tokenizer: Tokenizer, marks: Thinking, task: Task, completions: Sequence[Completion]
) -> DecodedGroup:
    """The completions as they are graded, but for the messages of episodes, which take time.

    Where the template has opened the thinking, the text does. If that never ends, it has no answer.
    """
    texts = []
    for each in completions:
        context = each.observations[-1].tokens if each.observations else task.prompt
        opener = opened_thinking(tokenizer, context, marks)
        texts.append(opener + tokenizer.decode(list(each.last_reply)))
    return DecodedGroup(
        texts,
        tokens=[each.tokens for each in completions],
        opening=task.opening or "",
        marks=marks,
        outcomes=[each.outcome for each in completions if each.outcome],
    )


def decode_with_messages(chat_codec: ChatCodec, task: Task, group: Group) -> DecodedGroup:
    """The whole of a group, as the owner's reward functions may read it."""
    marks = chat_codec.sampling.thinking_marks
    decoded = decode_group(chat_codec.tokenizer, marks, task, group.completions)
    return replace(decoded, messages=chat_codec.messages(task, group.prompt, group.completions))


def reported_rewards(
    rewards: Rewards,
    tokenizer: Tokenizer,
    marks: Thinking,
    assignment: Assignment,
    completions: Sequence[Completion],
) -> list[float | None]:
    """The rewards that a worker reports and a validator checks. A group with no score has none.

    They are all 0 where the owner grades. None stands for a single turn whose grader ran out of
    time, which a worker reports as 0. Raises `RewardFailed`.
    """
    task = assignment.task
    if grader_of(task, assignment.grader) == OWNER:
        return [0.0] * len(completions)
    spec = GradingSpec.of_task(task, assignment.grader)
    group = decode_group(tokenizer, marks, task, completions)
    report_progress()
    with patiently():  # A program in the sandbox may sleep for as long as its own limit allows.
        scores = rewards.score(spec, group, TrainerState(assignment.step))
    return [
        None if scores.timed_out[sample] and not task.episode else min(MAX_REWARD, reward)
        for sample, reward in enumerate(scores.for_training)
    ]
