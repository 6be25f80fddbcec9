"""Splitting the step allowance among actors, so that exactly the run's steps are stored whoever dies."""

import math
from collections.abc import Collection
from dataclasses import dataclass

_LARGEST_GRANT = 4096


@dataclass
class Account:
    """Of one incarnation of an actor."""

    slot: int
    granted: int = 0
    random: int = 0
    acknowledged: int = 0

    @property
    def outstanding(self) -> int:
        return self.granted - self.acknowledged


class Ledger:
    def __init__(self, stored_steps: int = 0) -> None:
        self.settled = stored_steps
        self.accounts: dict[int, Account] = {}  # by incarnation

    @property
    def env_steps(self) -> int:
        return self.settled + sum(account.acknowledged for account in self.accounts.values())

    @property
    def granted(self) -> int:
        return self.settled + sum(account.granted for account in self.accounts.values())

    def settle(self, incarnation: int, stored_steps: int) -> None:
        """Close an account once every shard refuses its actor. What it did not use can be granted again."""
        self.settled += max(stored_steps, self.accounts.pop(incarnation).acknowledged)

    def grant(self, incarnations: Collection[int], allowed: int, most_each: int, warmup_steps: int) -> bool:
        """Top these actors up, the neediest first. False if nothing was granted.

        An actor whose predecessor is not settled gets nothing: shards keep one count for each slot.
        """
        first_in_slot: dict[int, int] = {}
        for incarnation, account in self.accounts.items():
            first_in_slot.setdefault(account.slot, incarnation)
        eligible = [self.accounts[number] for number in first_in_slot.values() if number in incarnations]
        before = position = self.granted
        for account in sorted(eligible, key=lambda account: (account.outstanding, account.granted)):
            steps = max(0, min(most_each - account.outstanding, allowed - position))
            if (random := min(steps, warmup_steps - position)) > 0:
                account.random += random
            account.granted += steps
            position += steps
        return position > before


def grant_size(slack_steps: int, remaining_steps: int, actors: int, envs: int) -> int:
    """What one actor may hold at a time: its share of the slack, so that a slow one cannot hold up the rest."""
    return max(envs, min(_LARGEST_GRANT, math.ceil(min(slack_steps, remaining_steps) / max(1, actors))))
