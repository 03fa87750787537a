"""The free list of KV pages."""


class PagePool:
    """Pages are numbered from 1, because page 0 takes the writes of padding."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.free = list(range(num_pages, 0, -1))

    def take(self, count: int) -> list[int]:
        """The caller has checked that `count` pages are free."""
        start = len(self.free) - count
        pages = self.free[start:]
        del self.free[start:]
        pages.reverse()
        return pages

    def give(self, pages: list[int]) -> None:
        self.free.extend(reversed(pages))
