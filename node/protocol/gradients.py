"""What a certified node and the owner say to each other, so that the node trains too.

    GradientRequest        -> GradientJob + its samples, or Acknowledgement
    WeightsRequest         -> Acknowledgement + a piece of the adapter
    GradientPiece + file   -> Acknowledgement

As in `node.protocol.pool`, any of them may get a `Refusal` instead, and all are safe to repeat.
"""

from typing import Annotated, Literal

from msgspec import Meta

from node.protocol.envelope import Record
from node.protocol.fields import Count, Digest, Fields, KiB, MiB, Sentence, TokenId
from node.protocol.observations import Observation
from node.protocol.run import Policy

#: An adapter, or its gradient, travels in pieces of this many bytes before they are packed.
PIECE_SIZE = 8 * MiB
#: A larger adapter is trained by the owner alone. This many hold 268M parameters in 16 bits.
MAX_PIECES = 64
#: Of a job, with each sample's prompt. Its file then stays within `MAX_FILES_SIZE`.
MAX_JOB_TOKENS = 3 << 20
#: The sums over a gradient's tokens, from which an update's metrics are made.
SUMS = ("loss", "kl", "entropy", "clipped", "sampler_gap", "sampler_known", "tokens")
#: The reason of the refusal that a node gets once its gradients have been found wrong.
FAULTY = "faulty"

_Pieces = Annotated[tuple[Digest, ...], Meta(max_length=MAX_PIECES)]


class LossSettings(Fields, frozen=True):
    """All that the loss of a token depends on, beside the log-probabilities and the advantage."""

    kind: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"]
    #: The ratio is clipped this far below and above 1. For CISPO the second is the cap itself.
    clip_low: float
    clip_high: float
    #: The paper's delta, which bounds the ratio where the advantage is negative.
    ratio_cap: float
    #: Whether a token is weighted by how stale its policy was, and the most that it then counts.
    corrects_for_sampler: bool
    max_correction: float
    kl_coefficient: float
    entropy_coefficient: float
    #: Whether the KL term is weighted by the ratio, as in DeepSeek-V3.2.
    unbiased_kl: bool


class WeightedSample(Fields, frozen=True, array_like=True):
    """A sample with all that the loss needs to know of the rest of its batch.

    So the gradient of a batch is the sum of its samples', however they are divided.
    """

    prompt: tuple[TokenId, ...]
    tokens: tuple[TokenId, ...]
    observations: tuple[Observation, ...]
    advantage: float
    #: What each of its tokens counts for. It has the batch-wide divisor in it.
    weight: float
    #: Under the policy that drew it, if they are known. See `node.proof.logprobs`.
    logprobs: bytes

    @property
    def length(self) -> int:
        observed = sum(len(each.tokens) for each in self.observations)
        return len(self.prompt) + len(self.tokens) + observed


class GradientRequest(Record, frozen=True):
    """A request for a job. It hands back the last one, and `failure` says why, if that failed."""

    KIND = "gradient-request"
    LIMIT = 4 * KiB

    sequence: Count
    failure: Sentence = ""


class GradientJob(Record, frozen=True):
    """Asks for the gradient of the adapter, summed over the samples in the message's file.

    It is taken at `weights`, or if there are none at the adapter of `policy`, which is the step's.
    An `update` after the step's first holds its ratios against `first_weights`, or again that one.
    The KL term is against the adapter `reference`, or else against the base.
    """

    KIND = "gradient-job"
    LIMIT = 32 * KiB

    request: Digest
    policy: Policy
    update: Count
    samples: Digest
    loss: LossSettings
    checkpoints_activations: bool
    weights: _Pieces = ()
    first_weights: _Pieces = ()
    reference: _Pieces = ()
    #: The owner computes the same, and compares. So it is wanted even after its step has ended.
    is_audit: bool = False


class WeightsRequest(Record, frozen=True):
    """Asks for a piece that the node's job names."""

    KIND = "weights-request"
    LIMIT = 1 * KiB

    piece: Digest


class GradientPiece(Record, frozen=True):
    """Commits to one piece of a job's gradient. `seconds` are those that its device took."""

    KIND = "gradient-piece"
    LIMIT = 1 * KiB

    job: Digest
    number: Annotated[int, Meta(ge=0, lt=MAX_PIECES)]
    file: Digest
    seconds: Annotated[float, Meta(ge=0, le=1e9)]
    sums: Annotated[tuple[float, ...], Meta(min_length=len(SUMS), max_length=len(SUMS))]
