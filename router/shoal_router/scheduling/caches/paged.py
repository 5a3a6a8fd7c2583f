"""Gives sequences their blocks, from the prefix cache where it can."""

from shoal_router.scheduling.caches.blocks import BlockPool, chain_digest
from shoal_router.scheduling.plan import Plan
from shoal_router.scheduling.sequence import Sequence


class KvCache:
    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self._prefix_caching = prefix_caching

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def reusable_digests(self, sequence: Sequence) -> list[bytes]:
        """Those of the blocks that it need not compute itself.

        A token's logits come from computing the one before it, so that one is never skipped.
        """
        self._extend_digests(sequence)
        wanted = len(sequence.tokens) if sequence.score_from is None else sequence.score_from
        return sequence.digests[: (wanted - 1) // self.block_size]

    def attach(self, sequence: Sequence, hits: list[int], plan: Plan) -> None:
        """Starts a block table with `hits`, and extends it over every known token."""
        self.pool.share(hits)
        sequence.blocks = hits
        sequence.published = len(hits)
        sequence.computed = len(hits) * self.block_size
        plan.block_rows += [sequence.row] * len(hits)
        plan.block_ids += hits
        self.grow(sequence, len(sequence.tokens), plan)

    def grow(self, sequence: Sequence, tokens: int, plan: Plan) -> None:
        for _ in range(self.blocks_for(tokens) - len(sequence.blocks)):
            block = self.pool.allocate()
            sequence.blocks.append(block)
            plan.block_rows.append(sequence.row)
            plan.block_ids.append(block)

    def publish(self, sequence: Sequence) -> None:
        """Publishes blocks once they are planned: steps run in order, and none is withdrawn."""
        self._extend_digests(sequence)
        full = min(sequence.computed // self.block_size, len(sequence.digests))
        for index in range(sequence.published, full):
            self.pool.publish(sequence.blocks[index], sequence.digests[index])
        sequence.published = full

    def detach(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks = []

    def _extend_digests(self, sequence: Sequence) -> None:
        if not self._prefix_caching:
            return
        size, digests, tokens = self.block_size, sequence.digests, sequence.tokens
        for start in range(len(digests) * size, len(tokens) - size + 1, size):
            parent = digests[-1] if digests else sequence.root
            digests.append(chain_digest(parent, tokens[start : start + size]))
