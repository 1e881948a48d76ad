"""Proofs for an engine that decodes one token at a time, built beside it in a thread."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from node.proof.toploc import prove
from node.protocol.tasks import CHUNK_TOKENS

# An engine that schedules ahead may run this many tokens past a completion's end.
_OVERRUN = 2

#: A sample's number, and a position in its completion.
Place = tuple[int, int]


class Recorder:
    """Builds proofs from hidden states as they come.

    It holds about one chunk of hidden states for each sample. A place may be given again.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._filing: deque[Future[None]] = deque()
        self._rows: defaultdict[int, dict[int, torch.Tensor]] = defaultdict(dict)
        self._proofs: defaultdict[int, list[bytes]] = defaultdict(list)
        self._overflowed: set[int] = set()

    def add(self, places: Sequence[Place], hidden: torch.Tensor) -> None:
        """Files a hidden state for each place.

        It does not wait for the device. The caller must not write to `hidden` afterwards.
        """
        self._collect()
        copy = hidden.bfloat16().to("cpu", non_blocking=hidden.is_cuda)
        copied = None
        if hidden.is_cuda:
            copied = torch.cuda.Event()
            copied.record(torch.cuda.current_stream(hidden.device))
        self._filing.append(self._thread.submit(self._file, places, copy, copied))

    def finish(self, lengths: Mapping[int, int]) -> dict[int, list[bytes]]:
        """The proofs of these samples, given how long their completions came to be.

        They are then forgotten, and the others go on. A length of 0 gives a sample up.
        """
        self._thread.submit(self._prove, lengths).result()
        self._collect()
        for sample in lengths:
            self._rows.pop(sample, None)
        proofs = {sample: self._proofs.pop(sample) for sample in lengths}
        overflowed = any(lengths.get(sample) for sample in self._overflowed)
        self._overflowed -= lengths.keys()
        if overflowed:
            raise FloatingPointError("the model's hidden states are not finite")
        return proofs

    def _collect(self) -> None:
        """Raises what the thread has."""
        while self._filing and self._filing[0].done():
            self._filing.popleft().result()

    def _file(
        self, places: Sequence[Place], hidden: torch.Tensor, copied: torch.cuda.Event | None
    ) -> None:
        if copied:
            copied.synchronize()
        whole = {}
        for (sample, position), row in zip(places, hidden, strict=True):
            # A view would keep the whole batch alive for as long as its sample's last chunk.
            self._rows[sample][position] = row.clone()
            end = self._proved(sample) + CHUNK_TOKENS
            if position + 1 >= end + _OVERRUN:
                whole[sample] = end
        self._prove(whole)

    def _proved(self, sample: int) -> int:
        return CHUNK_TOKENS * len(self._proofs[sample])

    def _prove(self, ends: Mapping[int, int]) -> None:
        owners = []
        chunks = []
        for sample, end in ends.items():
            for start in range(self._proved(sample), end, CHUNK_TOKENS):
                positions = range(start, min(end, start + CHUNK_TOKENS))
                owners.append(sample)
                chunks.append(torch.stack([self._rows[sample].pop(each) for each in positions]))
        for sample, chunk, proof in zip(owners, chunks, prove(chunks), strict=True):
            self._proofs[sample].append(proof)
            if not chunk.sum(dtype=torch.float32).isfinite():
                self._overflowed.add(sample)
