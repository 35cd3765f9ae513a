"""An executor without a model, which checks that every KV slot a chunk attends to holds that request's own past."""

import numpy as np

from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.step import PENDING, Logprobs, StepOutput, pack

VOCAB_SIZE = 50


def states(tokens):
    """Stands for the keys and values of each position: they depend on every token so far."""
    result = [0]
    for token in tokens:
        result.append(hash((result[-1], token)))
    return result[1:]


def next_token(state, uniform, allowed=None):
    choices = range(VOCAB_SIZE) if allowed is None else np.flatnonzero(allowed).tolist()
    return choices[hash((state, uniform)) % len(choices)]


class FakeExecutor:
    def __init__(self, limits, num_blocks, overlaps=False):
        self.limits, self.num_blocks, self.overlaps = limits, num_blocks, overlaps
        self.cache = {}  # by KV slot: the token, and the state after it
        self.drawn = {}  # by request slot, in the last step only
        self.steps = []  # the start and token count of each chunk
        self.closed = False

    @property
    def tokens_computed(self):
        return sum(count for step in self.steps for _, count in step)

    def submit(self, chunks):
        self._check_shape(chunks)
        before, drawn, output = dict(self.cache), {}, StepOutput([])
        for chunk in chunks:
            tokens = [self.drawn[chunk.slot]] if chunk.tokens == [PENDING] else chunk.tokens
            slots = [block * BLOCK_SIZE + offset for block in chunk.blocks for offset in range(BLOCK_SIZE)]
            past = [before[slot] for slot in slots[: chunk.start]]
            sequence = [token for token, _ in past] + tokens
            sequence_states = states(sequence)
            assert [state for _, state in past] == sequence_states[: chunk.start]
            self.cache.update(
                list(zip(slots, zip(sequence, sequence_states, strict=True), strict=False))[chunk.start :]
            )
            if chunk.draw:
                assert chunk.draw.history == sequence[: chunk.start] + chunk.tokens
                token = drawn[chunk.slot] = next_token(sequence_states[-1], chunk.draw.uniform, chunk.draw.allowed)
                if chunk.draw.params.logprobs is not None:
                    output.logprobs[len(output.tokens)] = Logprobs(-token, {})
                output.tokens.append(token)
            elif chunk.wants_logits:
                output.logits.append(np.float32([[state % 1000] for state in sequence_states[chunk.start :]]))
        self.drawn = drawn
        self.steps.append([(chunk.start, len(chunk.tokens)) for chunk in chunks])
        return lambda: output

    def _check_shape(self, chunks):
        batch = pack(chunks)
        assert len(batch.tokens) <= self.limits.max_num_tokens
        assert batch.lengths.max() <= self.limits.max_seq_len
        assert len({chunk.slot for chunk in chunks}) == len(chunks)
        written = set(batch.cache_slots.tolist())
        assert len(written) == len(batch.tokens)
        for chunk in chunks:
            assert 0 <= chunk.slot < self.limits.max_batch_size
            assert chunk.tokens
            assert PENDING not in chunk.tokens or (self.overlaps and len(chunk.tokens) == 1)
            assert all(0 <= block < self.num_blocks for block in chunk.blocks)
            read = (chunk.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(chunk.start))
            assert written.isdisjoint(read)

    def close(self):
        self.closed = True
