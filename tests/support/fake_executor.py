"""An executor without a model, which checks that every KV slot and state that a chunk reads holds its own past."""

from itertools import count, pairwise

import numpy as np

from trtkit.kernels.batch import MAX_TENTATIVE_TOKENS
from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.sampling import reduce_logits
from trtkit.runtime.step import PENDING, pack

VOCAB_SIZE = 50
_LOGITS = 6 * np.random.default_rng(0).standard_normal((1009, VOCAB_SIZE), np.float32)


def states(tokens, before=0):
    """Stands for the keys and values of each position: they depend on every token so far."""
    result = [before]
    for token in tokens:
        result.append(hash((result[-1], token)))
    return result[1:]


def logits_of(states):
    return _LOGITS[[state % len(_LOGITS) for state in states]]


def text(length, kind=0):
    return [(position * position + kind * (position + 1)) % VOCAB_SIZE for position in range(length)]


class FakeExecutor:
    """With `errs`, it is a draft for the others: the same model, but for a quarter of its logits."""

    def __init__(self, limits, pools, overlaps=False, errs=False):
        self.limits, self.pools, self.overlaps, self.errs = limits, pools, overlaps, errs
        self.most_logit_rows = 0  # in a step
        self.ends = {}  # by request slot: where its last chunk ended
        self.caches = [{} for _ in pools]  # by KV slot: the position, the token, and the state after it
        self.recurrent = {}  # by state slot: the position, and the state there
        self.tentative = {}  # by request slot and place in its ring: the position, the token, and the state after it
        self.replayed = 0
        self.last_sampled = {}  # by request slot, in the last step only
        self.steps = []  # the start and token count of each chunk
        self.closed = False

    @property
    def tokens_computed(self):
        return sum(length for step in self.steps for _, length in step)

    def submit(self, chunks):
        batch = pack(chunks)
        self._check_shape(chunks, batch)
        tokens = [[self.last_sampled[chunk.slot]] if chunk.tokens == [PENDING] else chunk.tokens for chunk in chunks]
        places = [(tables, slots) for slots, tables in batch.paging]
        found, *others = (
            self._attend(pool, cache, *place, chunks, tokens)
            for pool, cache, place in zip(self.pools, self.caches, places, strict=False)
        )
        assert all(other == found for other in others)
        if self.pools[0].states:
            assert self._recur(self.pools[0].states, batch.states, chunks, tokens) == found
        rows = [found[row] for row in batch.logit_rows]
        logits = logits_of([state + (self.errs and state % 4 == 0) for state in rows])

        self.most_logit_rows = max(self.most_logit_rows, len(rows))

        sampling = [(chunk, own) for chunk, own in zip(chunks, tokens, strict=True) if chunk.samples]
        histories = [chunk.samples[0].history for chunk, _ in sampling]
        for chunk, own in sampling:
            first, last = chunk.samples[0], chunk.samples[-1]
            if not self.errs:
                assert [*last.history, *last.draft_tokens][chunk.start :] == chunk.tokens
            first.history = [*first.history[:-1], own[-len(chunk.samples)]]
        output = reduce_logits(logits, chunks)
        for (chunk, _), history in zip(sampling, histories, strict=True):
            chunk.samples[0].history = history
        slots = [chunk.slot for chunk in chunks for _ in chunk.samples]
        self.last_sampled = dict(zip(slots, output.tokens, strict=True))
        self.steps.append([(chunk.start, len(chunk.tokens)) for chunk in chunks])
        return lambda: output

    def _attend(self, pool, cache, tables, slots, chunks, tokens):
        """Returns the state after each token of the step."""
        assert 0 <= tables.min() <= tables.max() < pool.num_blocks
        written, entries = set(slots.tolist()), []
        assert len(written) == len(slots)
        for chunk, own, table in zip(chunks, tokens, tables.tolist(), strict=True):
            seen = range(max(0, chunk.start + 1 - pool.window) if pool.window else 0, chunk.start)
            read = [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in seen]
            assert written.isdisjoint(read)
            past = [cache[slot] for slot in read]
            assert [position for position, _, _ in past] == list(seen)
            assert all(hash((before[2], token)) == state for before, (_, token, state) in pairwise(past))
            own_states = states(own, past[-1][2] if past else 0)
            entries += zip(range(chunk.start, chunk.start + len(own)), own, own_states, strict=True)
        cache.update(zip(slots.tolist(), entries, strict=True))
        return [state for _, _, state in entries]

    def _recur(self, pool, steps, chunks, tokens):
        """Returns the state after each token of the step."""
        written = [slot for step in steps for _, slot in step.stores]
        assert len(set(written)) == len(written)
        assert all(0 <= slot < pool.num_running + pool.num_saved for slot in written)
        found = []
        for step, chunk, own in zip(steps, chunks, tokens, strict=True):
            assert step.slot == chunk.slot < pool.num_running
            assert step.source == step.slot or (step.source >= pool.num_running and step.source not in written)
            assert all(slot >= pool.num_running for _, slot in step.stores[:-1])
            assert not step.stores or step.stores[-1][1] == step.slot
            position, state = self.recurrent[step.source] if step.position else (0, 0)
            assert position == step.position <= chunk.start
            replayed = [self.tentative[step.slot, at % MAX_TENTATIVE_TOKENS] for at in range(position, chunk.start)]
            all_tokens = [token for _, token, _ in replayed] + own
            entries = list(zip(count(position), all_tokens, states(all_tokens, state)))
            assert entries[: len(replayed)] == replayed
            for at, slot in step.stores:
                assert at > position
                self.recurrent[slot] = at, entries[at - position - 1][2]
            for entry in entries[max(step.settled, chunk.start) - position :]:
                self.tentative[step.slot, entry[0] % MAX_TENTATIVE_TOKENS] = entry
            self.replayed += len(replayed)
            found += [state for _, _, state in entries[len(replayed) :]]
        return found

    def _check_shape(self, chunks, batch):
        assert len(batch.tokens) <= self.limits.max_num_tokens
        assert batch.lengths.max() <= self.limits.max_seq_len
        assert len({chunk.slot for chunk in chunks}) == len(chunks)
        for chunk in chunks:
            assert 0 <= chunk.slot < self.limits.max_batch_size
            assert chunk.tokens
            if not all(pool.can_rewind for pool in self.pools):
                assert chunk.start in (0, self.ends.get(chunk.slot))
            self.ends[chunk.slot] = chunk.start + len(chunk.tokens)
            assert PENDING not in chunk.tokens or (self.overlaps and len(chunk.tokens) == 1)

    def close(self):
        self.closed = True
