"""From the hidden states of ended chunks to their proofs."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from node.engines.torch.branches import Chunk
from node.proof.toploc import prove

# Many proofs at once cost little more than one.
_CHUNKS_AT_ONCE = 128
# Beyond this many batches, decoding waits for the thread, so that hidden states cannot pile up.
_MOST_BATCHES = 16


class Prover:
    """Proves chunks in batches, and tells which requests have all their proofs.

    With `in_thread` it works beside the caller, which suits one that mostly waits for a GPU.
    """

    def __init__(self, in_thread: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "proofs") if in_thread else None
        self._chunks: list[Chunk] = []
        self._tickets: list[int] = []
        self._batches = deque[tuple[Future[None], list[int]]]()

    def add(self, chunks: list[Chunk]) -> None:
        self._chunks += chunks

    def end(self, ticket: int) -> None:
        """All the chunks of this request have been added."""
        self._tickets.append(ticket)

    def take_proved(self, waits: bool) -> list[int]:
        """The tickets that have ended and are proved. With `waits`, that is all that have ended."""
        proved = []
        if self._tickets or len(self._chunks) >= _CHUNKS_AT_ONCE:
            if self._thread:
                self._batches.append(
                    (self._thread.submit(prove_chunks, self._chunks), self._tickets)
                )
            else:
                prove_chunks(self._chunks)
                proved += self._tickets
            self._chunks = []
            self._tickets = []
        batches = self._batches
        while batches and (waits or batches[0][0].done() or len(batches) > _MOST_BATCHES):
            proving, tickets = batches.popleft()
            proving.result()
            proved += tickets
        return proved


def prove_chunks(chunks: list[Chunk]) -> None:
    proofs = prove([torch.cat(chunk.states) for chunk in chunks])
    for chunk, proof in zip(chunks, proofs, strict=True):
        chunk.proof = proof
        chunk.states = []
