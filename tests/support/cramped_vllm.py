from node.engines.vllm.engine import VllmEngine


def start(folder, precision, longest):
    cramped = {"max_num_batched_tokens": 64, "max_num_seqs": 16, "num_gpu_blocks_override": 8}
    return VllmEngine(folder, precision, longest, **cramped)
