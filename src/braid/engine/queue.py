"""The sequences that wait for a place, by request, and the order in which they are looked at."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from braid.engine.sequence import Sequence


class Standing(NamedTuple):
    """A sequence's right to a place and to memory. The lowest is served first, and the highest is preempted first."""

    is_paused: bool
    priority: int
    num_siblings: int  # of its request's sequences, those that run and were admitted before it
    arrival: int  # of its request

    def outranks(self, other: "Standing") -> bool:
        """Returns whether this is the better standing by more than having come first."""
        return self[:-1] < other[:-1]


class Urgency(NamedTuple):
    """A prompt's right to the rows of a batch. The lowest is served first."""

    priority: int
    num_tokens: int  # that are left to compute


class Order(IntEnum):
    """The orders of the queue. Where the first request of one cannot start, that of the next may."""

    STANDING = 0
    FEWEST_ROWS = 1  # within a priority
    LEAST_MEMORY = 2  # whatever the priority


@dataclass(eq=False, slots=True)
class _Request:
    """The open sequences of one request."""

    priority: int
    arrival: int
    num_uncached: int  # tokens of its next sequence, when the prefix cache was last asked
    num_open: int = 0
    num_running: int = 0
    next_up: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)  # waiting, and not known to be paused
    leader: Sequence | None = None  # the running sequence whose prefix it waits for
    entries: list["_Entry"] = field(default_factory=list)  # one for each order, or none while it is not listed


_Entry = tuple[tuple[int, ...], _Request]  # the key ends with the arrival, so no two requests have the same


@dataclass(slots=True)
class _Followers:
    """The requests that wait for one running sequence to compute a prefix of theirs."""

    position: int  # the end of the shortest such prefix
    urgency: Urgency  # the lowest of theirs
    requests: dict[_Request, None] = field(default_factory=dict)  # an ordered set


def request_key(sequence: Sequence) -> Hashable:
    """Returns what the sequences of one request have in common. One that names no request is a request by itself."""
    return sequence.request_id or sequence, sequence.priority


class Queue:
    """Keeps the requests that have a waiting sequence sorted, so that a step looks only at the first of each `Order`.

    A request that waits for a shared prefix is in no order meanwhile, and neither is a paused sequence.
    """

    def __init__(self, count_uncached: Callable[[Sequence], int]) -> None:
        self.waiting: dict[Sequence, None] = {}  # all sequences without a lease, as an ordered set
        self._count_uncached = count_uncached
        self._requests: dict[Hashable, _Request] = {}  # those with an open sequence, be it a running one
        self._orders: list[list[_Entry]] = [[] for _ in Order]
        self._followers: dict[Sequence, _Followers] = {}  # by leader
        self._paused: dict[Sequence, None] = {}  # waiting ones, in the order in which they were set aside
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        """Queues a new sequence."""
        key = request_key(sequence)
        if key not in self._requests:
            self._requests[key] = _Request(sequence.priority, next(self._arrivals), self._count_uncached(sequence))
        request = self._requests[key]
        request.num_open += 1
        request.next_up[sequence] = None
        self.waiting[sequence] = None
        self._sort_in(request)

    def start(self, sequence: Sequence) -> None:
        """Takes note that a waiting sequence now runs."""
        request = self._request_of(sequence)
        del self.waiting[sequence]
        del request.next_up[sequence]
        request.num_running += 1
        self._sort_in(request)

    def put_back(self, sequence: Sequence) -> None:
        """Makes a sequence that has lost its lease the next of its request."""
        request = self._request_of(sequence)
        request.num_running -= 1
        request.num_uncached = self._count_uncached(sequence)
        request.next_up[sequence] = None
        request.next_up.move_to_end(sequence, last=False)
        self.waiting[sequence] = None
        self._sort_in(request)
        self._release_followers(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forgets a waiting or running sequence."""
        request = self._request_of(sequence)
        if sequence in self.waiting:
            del self.waiting[sequence]
            request.next_up.pop(sequence, None)
            self._paused.pop(sequence, None)
        else:
            request.num_running -= 1
        request.num_open -= 1
        if request.num_open == 0:
            del self._requests[request_key(sequence)]
        self._sort_in(request)
        self._release_followers(sequence)

    def first(self, order: Order) -> Sequence | None:
        """Returns the next sequence of the first request in an order, if there is any."""
        entries = self._orders[order]
        while entries:
            _, request = entries[0]
            sequence = next(iter(request.next_up))
            if not sequence.is_paused:
                return sequence
            del request.next_up[sequence]
            self._paused[sequence] = None
            self._sort_in(request)
        return None

    def upcoming(self, num_requests: int) -> list[Sequence]:
        """Returns the next sequence of each of the first requests by standing."""
        return [next(iter(request.next_up)) for _, request in self._orders[Order.STANDING][:num_requests]]

    def recount(self, sequence: Sequence) -> int:
        """Returns how many of a waiting sequence's tokens the prefix cache lacks now, and sorts its request by that."""
        request = self._request_of(sequence)
        request.num_uncached = self._count_uncached(sequence)
        self._sort_in(request)
        return request.num_uncached

    def follow(self, sequence: Sequence, leader: Sequence, position: int) -> None:
        """Sets a sequence's request aside until a running sequence has committed its tokens up to this position."""
        request = self._request_of(sequence)
        urgency = Urgency(request.priority, request.num_uncached)
        followers = self._followers.setdefault(leader, _Followers(position, urgency))
        followers.position = min(followers.position, position)
        followers.urgency = min(followers.urgency, urgency)
        followers.requests[request] = None
        request.leader = leader
        self._sort_in(request)

    def wake(self) -> None:
        """Brings back the sequences that are no longer paused, and the requests that have no leader to wait for."""
        for sequence in [sequence for sequence in self._paused if not sequence.is_paused]:
            del self._paused[sequence]
            request = self._request_of(sequence)
            request.next_up[sequence] = None
            self._sort_in(request)
        for leader, followers in list(self._followers.items()):
            if leader.lease is None or leader.is_paused or leader.lease.num_committed >= followers.position:
                self._release_followers(leader)

    def standing(self, sequence: Sequence) -> Standing:
        """Returns the standing that a waiting sequence would have if it ran."""
        request = self._request_of(sequence)
        return Standing(False, request.priority, request.num_running, request.arrival)

    def standings(self, running: Iterable[Sequence]) -> dict[Sequence, Standing]:
        """Returns the standing of each running sequence, given all of them in the order of their admission."""
        standings = {}
        num_seen: Counter[int] = Counter()  # by arrival
        for sequence in running:
            arrival = self._request_of(sequence).arrival
            num_siblings = num_seen.get(arrival, 0)
            num_seen[arrival] = num_siblings + 1
            standings[sequence] = Standing(sequence.is_paused, sequence.priority, num_siblings, arrival)
        return standings

    def urgency(self, sequence: Sequence) -> Urgency:
        """Returns the urgency of a running sequence. Those that wait for its prefix lend it theirs."""
        assert sequence.lease is not None
        own = Urgency(sequence.priority, len(sequence.token_ids) - sequence.lease.num_committed)
        if sequence in self._followers:
            return min(own, self._followers[sequence].urgency)
        return own

    def _request_of(self, sequence: Sequence) -> _Request:
        return self._requests[request_key(sequence)]

    def _release_followers(self, leader: Sequence) -> None:
        if leader not in self._followers:
            return
        for request in self._followers.pop(leader).requests:
            request.leader = None
            if request.next_up:
                request.num_uncached = self._count_uncached(next(iter(request.next_up)))
            self._sort_in(request)

    def _sort_in(self, request: _Request) -> None:
        """Moves a request that has changed to its place in each order, or out of them if it has nothing to start."""
        for entries, entry in zip(self._orders, request.entries, strict=False):
            del entries[bisect_left(entries, entry)]
        request.entries = []
        if not request.next_up or request.leader is not None:
            return
        length = len(next(iter(request.next_up)).token_ids)
        keys = {
            Order.STANDING: (request.priority, request.num_running),
            Order.FEWEST_ROWS: (request.priority, request.num_running, request.num_uncached),
            Order.LEAST_MEMORY: (request.num_running, length),
        }
        request.entries = [((*keys[order], request.arrival), request) for order in Order]
        for entries, entry in zip(self._orders, request.entries, strict=True):
            insort(entries, entry)
