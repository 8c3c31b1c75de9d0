"""Engines whose ranks are other processes, as one engine.

Each steps on a thread of its own. So one replica's long prompt holds no other up, and no interrupt can leave a batch
with only some of its ranks.
"""

import threading
from dataclasses import dataclass, field
from statistics import fmean

from braid.engine.core import Engine
from braid.engine.sequence import Sequence
from braid.errors import EngineError
from braid.runtime.ranks.balancer import Balancer
from braid.runtime.ranks.group import Ranks

_SLACK = 4  # a replica with a sequence's prefix may have this many more than twice the sequences of the idlest


@dataclass(eq=False)
class _Replica:
    engine: Engine
    metrics: dict[str, float]  # as of when it last rested
    sequences: set[Sequence] = field(default_factory=set)
    arrivals: list[Sequence] = field(default_factory=list)  # for when it rests
    advanced: list[Sequence] | None = None  # by a step that has not been reported


class Replicas:
    def __init__(self, engines: list[Engine], ranks: Ranks, balancer: Balancer | None) -> None:
        self._replicas = [_Replica(engine, engine.metrics()) for engine in engines]
        self._ranks, self._balancer, self._in_lockstep = ranks, balancer, engines[0].in_lockstep
        self._stepping: set[_Replica] = set()  # only their threads may touch their engines
        self._changed = threading.Condition()
        self._round = threading.Barrier(len(engines) if self._in_lockstep else 1)
        self._error: Exception | None = None
        self._has_ended = self._has_lost_report = False
        ranks.on_end(self._end)
        for replica in self._replicas:
            threading.Thread(target=self._run, args=(replica,), name="braid-replica", daemon=True).start()

    def _end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _run(self, replica: _Replica) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: replica in self._stepping or self._has_ended)
                if replica not in self._stepping:
                    return
            try:
                replica.advanced = replica.engine.step()
                if self._round.wait() == 0 and self._balancer:
                    self._balancer.step()
            except Exception as error:
                self._error = self._error or error
                self._round.abort()
                self._ranks.close()
            with self._changed:
                self._stepping.remove(replica)
                self._changed.notify_all()

    def _rest(self, replica: _Replica) -> Engine:
        """Waits for the end of its step."""
        with self._changed:
            self._changed.notify_all()  # in case an interrupt came before it was woken
            self._changed.wait_for(lambda: replica not in self._stepping)
        while replica.arrivals:
            replica.engine.add(replica.arrivals.pop(0))
        return replica.engine

    @property
    def has_work(self) -> bool:
        return not self._has_ended and any(each.arrivals or each.engine.has_work for each in self._replicas)

    @property
    def accepted_by_position(self) -> list[int]:
        return list(map(sum, zip(*(each.engine.accepted_by_position for each in self._replicas), strict=True)))

    def add(self, sequence: Sequence) -> None:
        """To the replica that has most of its prefix, unless that is far busier than another."""

        def merit(replica: _Replica) -> tuple[int, int]:
            cache = replica.engine.cache
            num_held = cache.num_reusable(sequence.token_ids, sequence.first_logit_position, sequence.cache_salt)
            return num_held, -len(replica.sequences)

        limit = 2 * min(len(each.sequences) for each in self._replicas) + _SLACK
        chosen = max((each for each in self._replicas if len(each.sequences) <= limit), key=merit)
        chosen.sequences.add(sequence)
        chosen.arrivals.append(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        for replica in self._replicas:
            if sequence in replica.sequences:
                self._rest(replica).finish(sequence, reason)
                replica.sequences.remove(sequence)

    def step(self) -> list[Sequence]:
        """Returns when any replica has ended a step. In lockstep, that is when all have."""
        if self._has_lost_report and not self._has_ended:
            for replica in self._replicas:
                self._rest(replica)
                replica.advanced = None
            self._has_lost_report = False
            return [sequence for replica in self._replicas for sequence in replica.sequences]
        resting = [each for each in self._replicas if each not in self._stepping and each.advanced is None]
        due = [each for each in resting if self._rest(each).has_work or self._in_lockstep]
        self.metrics()
        with self._changed:
            self._stepping.update(() if self._has_ended else due)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._stepping or (not self._in_lockstep and self._reporting()))
            reporting = self._reporting()
        if self._has_ended:
            self._ranks.close()  # waits until they are gone
            raise EngineError(str(self._error or self._ranks.failure)) from self._error
        advanced = [sequence for each in reporting for sequence in each.advanced or () if sequence in each.sequences]
        for replica in reporting:
            replica.advanced = None
        return advanced

    def _reporting(self) -> list[_Replica]:
        return [each for each in self._replicas if each.advanced is not None and each not in self._stepping]

    def restart(self, sequences: list[Sequence]) -> list[Sequence]:
        """An interrupt harms no step here, and waits for none. It may have lost a report, so the next one has all."""
        self._has_lost_report = True
        return []

    def reset_prefix_cache(self) -> None:
        for replica in self._replicas:
            self._rest(replica).reset_prefix_cache()

    def metrics(self) -> dict[str, float]:
        for replica in self._replicas:
            if replica not in self._stepping:
                replica.metrics = self._rest(replica).metrics()
        totals = {name: sum(each.metrics[name] for each in self._replicas) for name in self._replicas[0].metrics}
        totals["num_requests_waiting"] += sum(len(each.arrivals) for each in self._replicas)
        return totals | {"kv_cache_usage_perc": fmean(each.metrics["kv_cache_usage_perc"] for each in self._replicas)}
