"""Grading a task that names its own grader."""

from node.protocol.tasks import Task
from node.rewards.calling import TrainerState
from node.rewards.inputs import DecodedGroup, GradingSpec


def as_a_worker(rewards, grader, texts, answer, tokens=()):
    spec = GradingSpec.of_task(Task((0,), answer), grader)
    return list(rewards.score(spec, DecodedGroup(texts, tokens), TrainerState()).for_training)
