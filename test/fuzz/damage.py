"""Seeded damage to sound inputs, and the check that a reader takes each or refuses it with an error of its own."""

import contextlib
import copy
import signal
import traceback

ODD = [
    None, True, False, 0, 1, -1, 3, 10**12, 2**64, 0.5, -0.5, 1e308, float("inf"), float("nan"), "", "a", "7", "\0",
    "~nobody-here", "é" * 300, [], [None], [-1], ["a"], [[]], [{}], [-2, -2], {}, {"a": 1}, {"a": None}, {"a": {}},
]  # fmt: skip
PATIENCE = 10  # seconds of processor time, after which a reader counts as hung


def _places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from _places(child)


def damage_json(rng, sound, odd=ODD):
    """A copy in which one or two entries, at any depth, are odd or gone. A few copies are left sound."""
    value = copy.deepcopy(sound)
    for _ in range(rng.choice([0, 1, 1, 1, 1, 1, 2, 2])):
        if places := list(_places(value)):
            parent, key = rng.choice(places)
            if rng.random() < 0.15:
                del parent[key]
            else:
                parent[key] = copy.deepcopy(rng.choice(odd))
    return value


def damage_bytes(rng, sound, within=None, pieces=()):
    """A copy that is cut off, or has bytes changed, dropped or put in among its first `within`."""
    data = bytearray(sound)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, kind = rng.randrange(min(within or len(data), len(data)) + 1), rng.random()
        if kind < 0.1:
            del data[at:]
        elif kind < 0.2:
            del data[at : at + rng.randrange(1, 9)]
        elif pieces and kind < 0.7:
            data[at:at] = rng.choice(pieces)
        else:
            data[at : at + 1] = [rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])]
    return bytes(data)


class Hung(BaseException):
    pass


def _give_up(*_):
    raise Hung


class Trials:
    """`with trials.of(case):` runs one case. Faults are gathered, so that one run shows each kind once."""

    def __init__(self):
        self.taken, self.refused, self.faults = 0, 0, {}

    @contextlib.contextmanager
    def of(self, case, refusal=()):
        before = signal.signal(signal.SIGPROF, _give_up)
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)
        try:
            yield
            self.taken += 1
        except refusal as error:
            assert len(str(error)) > 10, case
            self.refused += 1
        except (Exception, Hung) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = next((frame for frame in reversed(frames) if "/banyan/" in frame.filename), frames[-1])
            place = f"{last.filename.rpartition('/banyan/')[2]}:{last.lineno} {type(error).__name__}"
            self.faults.setdefault(place, f"{error!s:.200}\n    for {case!r:.600}")
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, before)

    def check(self):
        """If every case is taken, or every one refused, the damage was not what decided."""
        assert not self.faults, "\n".join(f"{place}: {fault}" for place, fault in self.faults.items())
        assert self.taken and self.refused, (self.taken, self.refused)


def changes(sound, damaged):
    """The entries at the top that differ, to show beside a fault."""
    return {key: damaged.get(key, "gone") for key in sound if key not in damaged or damaged[key] != sound[key]}
