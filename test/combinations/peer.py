"""Plays a prefill server and then a decode server on the same runner, with host memory in place of the network."""

from itertools import count

from banyan.protocol.transfer import Available, Cancel, Done, Fetch, HostCopy, ReceiveKV, SendKV


class Peer:
    """A connector. Each offer's pages are copied to the host, and wait there for their claim."""

    def __init__(self, runner):
        self.fetched_groups = set()
        self._runner, self._host_pages = runner, count(1)
        self._offers, self._claims, self._events = {}, {}, []

    def start_transfer(self, transfer):
        if isinstance(transfer, SendKV):
            kept = [[next(self._host_pages) for _ in pages] for pages in transfer.pages]
            self._offers[transfer.handoff.room] = transfer, kept
            self._runner.start_transfer(HostCopy(transfer.id, sum(transfer.pages, []), sum(kept, []), to_host=True))
        elif isinstance(transfer, ReceiveKV):
            offer, self._claims[transfer.id] = self._offers[transfer.handoff.room]
            self._events.append(Available(transfer.id, offer.length, offer.cached_tokens))
        elif isinstance(transfer, Fetch) and transfer.id in self._claims:
            kept, pages, host_pages = self._claims.pop(transfer.id), [], []
            for run in transfer.runs:
                self.fetched_groups.add(run.group)
                pages += run.pages
                host_pages += kept[run.group][run.first : run.first + len(run.pages)]
            self._runner.start_transfer(HostCopy(transfer.id, pages, host_pages, to_host=False))
        elif isinstance(transfer, Cancel) and self._claims.pop(transfer.id, None) is not None:
            self._events.append(Done(transfer.id))

    def poll_transfers(self, wait=False):
        events, self._events = self._events, []
        return events + self._runner.poll_transfers(wait)
