"""Who holds which pages, for a model that has window or state groups. Other models never come here."""

from collections.abc import Iterable

from banyan.protocol.capacity import Capacity
from banyan.protocol.plan import StepPlan
from banyan.scheduler.memory import Memory
from banyan.scheduler.request import Allocation, Request
from banyan.scheduler.side_groups import Side, States, Windows


class GroupedMemory(Memory):
    """A prompt takes its full pages at once, and its window pages `stride` tokens ahead of what is computed."""

    def __init__(self, num_slots: int, capacity: Capacity, caching: bool, stride: int) -> None:
        super().__init__(num_slots, capacity.num_pages, capacity.page_size, caching)
        self._stride = stride
        self.sides: list[Side] = [
            Windows(group, self.page_size, number) if group.window else States(group, self.page_size, caching)
            for number, group in enumerate(capacity.side_groups, 1)
        ]
        self.cache.on_evict += [side.cache.detach for side in self.sides]

    def lacks_side_pages(self, request: Request) -> bool:
        hit = self.cache.peek(request.namespace, self._hit(request))
        length = min(len(request.tokens), len(hit) * self.page_size + self._stride)
        return not all(side.admits(hit, length) for side in self.sides)

    def seat(self, request: Request) -> Allocation | None:
        known = self.cache.match(request.namespace, self.reusable(request)) * self.page_size
        if self.lacks_side_pages(request) or (seat := super().seat(request)) is None:
            return None
        length = min(seat.prefill_end, seat.computed + self._stride)
        for side in self.sides:
            side.seat(seat)
            side.grow(seat, length, length)
        # Where its text leaves the tree, others will too. And its next turn, or its twin, begins with all of it.
        self.expect(seat, known)
        self.expect(seat, seat.prefill_end - 1)
        return seat

    def expect(self, seat: Allocation, length: int) -> None:
        for side in self.sides:
            side.expect(seat, seat.request.boundary(length, self.page_size))

    def grow(self, seat: Allocation, length: int) -> bool:
        needed = wanted = length
        if not seat.decoding:
            needed, wanted = (min(length, start + self._stride) for start in (seat.computed, seat.planned))
        if not (all(side.can_grow(seat, needed) for side in self.sides) and super().grow(seat, length)):
            return False
        for side in self.sides:
            side.grow(seat, needed, wanted)
        return True

    def describe(self, plan: StepPlan, seats: list[Allocation]) -> None:
        for side in self.sides:
            side.describe(plan, seats)

    def publish(self, seat: Allocation) -> list[int]:
        start, duplicates = seat.in_tree, super().publish(seat)
        for side in self.sides:
            side.publish(seat, start)
        return duplicates

    def let_go(self) -> None:
        self.version += sum([side.let_go() for side in self.sides])

    def release(self, seat: Allocation) -> None:
        super().release(seat)
        for side in self.sides:
            side.release(seat)

    def audit(self, seats: list[Allocation], duplicates: Iterable[int]) -> None:
        super().audit(seats, duplicates)
        tree_pages = {page for node in self.cache.nodes() for page in node.pages}
        for side in self.sides:
            side.cache.audit(side.held(), tree_pages)

    def _hit(self, request: Request) -> bytes:
        """The longest prefix that every group can resume."""
        pages = self.cache.peek(request.namespace, self.reusable(request))
        end, before = len(pages), -1
        while end != before:
            end, before = request.boundary(end * self.page_size, self.page_size) // self.page_size, end
            for side in self.sides:
                end = side.resumable(pages, end)
        return request.key(0, end * self.page_size)
