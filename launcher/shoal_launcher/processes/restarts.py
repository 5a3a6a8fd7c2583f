"""Counts restarts of the shards against --max-shard-restarts.

Only one process counts: the launcher under `shoal serve`, or else a `shoal router` that was
started by hand.
"""

from dataclasses import dataclass


@dataclass
class RestartBudget:
    limit: int
    used: int = 0

    def take(self) -> bool:
        """Uses up one restart. Returns False if none is left."""
        if self.used >= self.limit:
            return False
        self.used += 1
        return True
