"""How many samples the torch engine decodes at once. No torch: the planner asks too."""

#: Bounds the logits of one step.
MAX_SAMPLES = 512
# On a CPU, a larger batch of long samples makes each of them late, and no more tokens a second.
_CPU_SAMPLES = 64
_CPU_TOKENS = 1 << 12
# Below 16 rows, a step takes as long as reading the weights does.
_BUCKETS = (16, 32, 48, 64, 96, 128, 192, 256, 384)


def most_samples(is_on_cpu: bool, max_tokens: int) -> int:
    """The largest batch that is worth decoding, if there is memory for it."""
    if not is_on_cpu:
        return MAX_SAMPLES
    return min(MAX_SAMPLES, max(_CPU_SAMPLES, _CPU_TOKENS // max_tokens))


def bucket_of(rows: int) -> int:
    """The size to which a batch is filled up, so that a device meets only a few shapes."""
    return next((size for size in _BUCKETS if size >= rows), -(-rows // 256) * 256)
