"""Reads a Step message: which tokens to compute, and what is wanted of their logits."""

from dataclasses import dataclass, field
from typing import NamedTuple

from shoal_proto import shard_pb2
from shoal_shard.batch import Entry
from shoal_shard.step.rows import RowTable, SequenceOptions


class Draw(NamedTuple):
    """One token to sample. An entry has one for its last token and one for each draft."""

    entry: int
    sequence: SequenceOptions
    row: int
    position: int  # of the token to be sampled
    source: int  # the token of the batch whose logits it comes from
    mask: bytes | None
    guess: int | None  # the draft that the entry's next draw assumes


class Scoring(NamedTuple):
    """Prompt tokens whose logprobs are wanted."""

    entry: int
    row: int
    positions: range
    source: int  # the token of the batch whose logits score the first
    top_n: int


@dataclass
class StepWork:
    entries: list[Entry] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    scorings: list[Scoring] = field(default_factory=list)


def read_step(step: shard_pb2.Step, table: RowTable) -> StepWork:
    drafts = {draft.entry: list(draft.token_ids) for draft in step.drafts}
    masks = {(mask.entry, mask.offset): mask.allowed for mask in step.masks}
    plan, first = StepWork(), 0
    columns = zip(step.rows, step.starts, step.counts, step.samples, strict=True)
    for entry, (row, start, count, samples) in enumerate(columns):
        sequence, guesses, end = table[row], drafts.get(entry, []), start + count
        plan.entries.append(Entry(row, start, count + len(guesses)))
        if samples:
            for offset, guess in enumerate([*guesses, None]):
                source, mask = first + count - 1 + offset, masks.get((entry, offset))
                plan.draws.append(Draw(entry, sequence, row, end + offset, source, mask, guess))
        if sequence.score_from is not None:
            scored = range(
                max(start + 1, sequence.score_from), min(end + 1, sequence.prompt_length)
            )
            if scored:
                source = first + scored.start - 1 - start
                plan.scorings.append(Scoring(entry, row, scored, source, sequence.top_n))
        first += count + len(guesses)
    return plan
