"""What a shard does with a step, without the arithmetic, and checking all that it is told.

A cache slot holds a fingerprint of its token and every token before it. Each entry verifies every
slot that it would attend to, and the next token depends on the fingerprint alone. So a stale,
shared or overwritten block is caught where it is read.
"""

import zlib
from dataclasses import dataclass, field

from shoal_proto import shard_pb2

VOCAB_SIZE = 259
EOS = 2
LETTERS = range(67, 93)  # a to z in the byte tokenizer


def extend_prints(prints, tokens, adapter=""):
    for token in tokens[len(prints) :]:
        previous = prints[-1] if prints else zlib.crc32(adapter.encode())
        prints.append(hash((previous, token)) % 2**40)
    return prints


def babble(row, fingerprint, allowed):
    """Letters, mostly in a cycle of five so that some drafts are right and some are wrong."""
    noise = hash((fingerprint, row.sequence.seed)) >> 8
    if allowed is not None:
        return EOS if EOS in allowed else allowed[noise % len(allowed)]
    return LETTERS[(row.tokens[-1] + 1) % 5 if noise % 8 else noise // 8 % 26]


def logprob_of(fingerprint):
    return -(fingerprint % 1024) / 256


def expected_output(prompt, count, seed=None, adapter=""):
    """What `babble` generates for a sequence that runs undisturbed."""
    row = Row(shard_pb2.NewSequence(seed=seed, adapter=adapter), list(prompt))
    for _ in range(count):
        row.tokens.append(babble(row, row.fingerprints()[-1], None))
    return row.tokens[len(prompt) :]


@dataclass
class Row:
    sequence: shard_pb2.NewSequence
    tokens: list
    blocks: list = field(default_factory=list)
    prints: list = field(default_factory=list)

    def fingerprints(self):
        return extend_prints(self.prints, self.tokens, self.sequence.adapter)

    @property
    def output(self):
        return self.tokens[self.sequence.prompt_length :]


class PretendModel:
    """`choose(row, fingerprint, allowed)` picks a token, or raises ValueError to fail its row."""

    def __init__(self, limits, num_blocks, block_size, choose=babble):
        self.limits = limits
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.choose = choose
        self.rows = {}
        self.slots = {}
        self.computed_tokens = 0

    def filter(self, rows):
        for row in rows:
            del self.rows[row]

    def step(self, step, sequences=()):
        for sequence in sequences:
            assert sequence.row not in self.rows and sequence.row < self.limits.max_rows
            self.rows[sequence.row] = Row(sequence, list(sequence.token_ids))
        for row, block in zip(step.block_rows, step.block_ids, strict=True):
            assert block < self.num_blocks
            self.rows[row].blocks.append(block)

        drafts = {draft.entry: list(draft.token_ids) for draft in step.drafts}
        entries = list(zip(step.rows, step.starts, step.counts, step.samples, strict=True))
        assert entries and len(set(step.rows)) == len(entries)
        tokens = sum(step.counts) + sum(map(len, drafts.values()))
        assert tokens <= self.limits.max_step_tokens
        self.computed_tokens += tokens

        written = set()
        for entry, (row, start, count, samples) in enumerate(entries):
            self._write(self.rows[row], start, count, samples, drafts.get(entry, []), written)
        response = shard_pb2.StepResponse()
        for entry, (row, start, count, samples) in enumerate(entries):
            self._read(self.rows[row], start + count)
            self._score(response, entry, self.rows[row], start, count)
            masks = {mask.offset: mask.allowed for mask in step.masks if mask.entry == entry}
            before = len(response.token_ids)
            if samples:
                self._sample(response, entry, self.rows[row], drafts.get(entry, []), masks)
            response.token_counts.append(len(response.token_ids) - before)
        return response

    def _write(self, row, start, count, samples, draft, written):
        assert count > 0 and start + count <= len(row.tokens)
        assert samples == (start + count == len(row.tokens))
        assert len(draft) <= (self.limits.max_draft_tokens if samples else 0)
        assert len(row.tokens) + len(draft) < self.limits.max_sequence_tokens
        prints = row.fingerprints()
        if draft:
            prints = extend_prints(list(prints), row.tokens + draft)
        for position in range(start, start + count + len(draft)):
            index, offset = divmod(position, self.block_size)
            block = row.blocks[index]
            assert (block, offset) not in written
            written.add((block, offset))
            self.slots.setdefault(block, [None] * self.block_size)[offset] = prints[position]

    def _read(self, row, end):
        blocks = row.blocks[: -(-end // self.block_size)]
        held = [slot for block in blocks for slot in self.slots[block]]
        assert held[:end] == row.prints[:end], "a block does not hold what its reader expects"

    def _score(self, response, entry, row, start, count):
        sequence = row.sequence
        if not sequence.HasField("score_from"):
            return
        end = min(start + count + 1, sequence.prompt_length)
        positions = range(max(start + 1, sequence.score_from), end)
        for position in positions:
            scores = response.prompt_scores[entry]
            scores.first_position = positions[0]
            scores.logprobs.append(logprob_of(row.prints[position]))
            if sequence.top_n:
                scores.top_tokens.append(top_tokens(row.tokens[position], sequence.top_n))

    def _sample(self, response, entry, row, draft, masks):
        assert not masks or sorted(masks) == list(range(len(draft) + 1))
        for offset, guess in enumerate([*draft, None]):
            bits = int.from_bytes(masks[offset], "little") if masks else None
            allowed = [t for t in range(VOCAB_SIZE) if bits >> t & 1] if masks else None
            try:
                token = self.choose(row, row.fingerprints()[-1], allowed)
            except ValueError as error:
                response.errors[entry] = str(error)
                row.tokens.append(0)  # a step that is already on its way will compute it
                return
            row.tokens.append(token)
            if row.sequence.top_n:
                top = top_tokens(token, row.sequence.top_n)
                response.top_tokens[len(response.token_ids)].CopyFrom(top)
            response.token_ids.append(token)
            response.logprobs.append(logprob_of(row.fingerprints()[-1]))
            if token != guess:
                return


def top_tokens(first, count):
    ids = [first, *(letter for letter in LETTERS if letter != first)][:count]
    return shard_pb2.TopTokens(token_ids=ids, logprobs=[-0.5 - rank for rank in range(count)])
