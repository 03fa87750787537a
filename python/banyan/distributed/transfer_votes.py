"""Merges what the ranks each say of a transfer into the one event that the scheduler hears."""

from collections import defaultdict

from banyan.protocol.transfer import Available, Done, TransferEvent


class TransferVotes:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._available: defaultdict[int, list[Available]] = defaultdict(list)  # by the transfer's id
        self._done: defaultdict[int, list[Done]] = defaultdict(list)

    def is_first_failure(self, event: TransferEvent) -> bool:
        if not isinstance(event, Done) or event.failure is None:
            return False
        return not any(earlier.failure for earlier in self._done[event.id])

    def add(self, event: TransferEvent) -> list[TransferEvent]:
        """The merged event, if this was the last rank's."""
        if isinstance(event, Available):
            self._available[event.id].append(event)
            return [event] if len(self._available[event.id]) == self._ranks else []
        self._done[event.id].append(event)
        if len(self._done[event.id]) < self._ranks:
            return []
        self._available.pop(event.id, None)
        failures = [done.failure for done in self._done.pop(event.id) if done.failure]
        return [Done(event.id, failures[0] if failures else None)]
