"""A world for an engine's episodes, and what they must come to."""

import random

import torch
from transformers import AutoModelForCausalLM

from node.engines.interface import Turn
from node.engines.replay import measure
from node.model.loading import build_model
from node.proof.rollouts import Group
from node.proof.sampling import Distributions
from node.proof.thresholds import PROFILES, judge
from node.protocol.observations import interleaved
from node.protocol.tasks import Assignment, Task


def respond(turn):
    """From none to 11 tokens, stop tokens among them, or now and then the end."""
    rng = random.Random(str(turn.reply))
    observation = tuple(rng.choices(range(300), k=rng.randrange(12)))
    return None if len(observation) >= turn.room or rng.random() < 0.1 else observation


def own_logits(stock, prompt, completion):
    """By a plain pass over the whole sequence, for each token that the model drew."""
    sequence, places = interleaved(completion.tokens, completion.observations)
    logits = stock(torch.tensor([[*prompt, *sequence]])).logits[0]
    return logits[[len(prompt) - 1 + place for place in places]]


@torch.no_grad()
def assert_plain_episodes(folder, requests, results, sampling):
    stock = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    assigned = []
    for request, completions in zip(requests, results, strict=True):
        for seed, each in zip(request.seeds, completions, strict=True):
            rows = torch.arange(len(each.tokens))
            draws = Distributions(own_logits(stock, request.prompt, each), sampling.temperature)
            seeds, tokens = torch.full_like(rows, seed), torch.tensor(each.tokens)
            assert draws.margins(rows, seeds, rows, tokens).max() < 1e-3
            start, room = 0, sampling.max_tokens
            for after, observed in (*each.observations, (len(each.tokens), None)):
                reply = each.tokens[start:after]
                start, room = after, room - len(reply)
                assert not any(map(sampling.stops_at, reply[:-1]))
                end = request.stop_strings and request.stop_strings.end_of(reply)
                assert end in (None, len(reply))
                has_stopped = end or sampling.stops_at(reply[-1])
                assert has_stopped or len(reply) == request.turn_tokens or not room
                assert len(reply) <= request.turn_tokens
                assert observed == respond(Turn(0, 0, reply, room))
                room -= len(observed or ())
        task = Assignment(0, 0, Task(request.prompt, ""), "", request.seeds)
        assigned.append((task, Group(0, request.prompt, tuple(completions), ())))
    measured = measure(build_model(folder, "fp32"), assigned, sampling.temperature)
    for each, (_, group) in zip(measured, assigned, strict=True):
        assert judge(each.statistics, group.token_count, PROFILES["fp32"]).judgement == "accepted"
