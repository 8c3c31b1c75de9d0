"""Engines whose ranks are other processes, as one engine.

Each steps on a thread of its own. So one replica's long prompt holds no other up, and no interrupt can leave a batch
with only some of its ranks.
"""

import threading
from bisect import bisect_right, insort
from dataclasses import dataclass, field
from statistics import fmean

from braid.engine import Engine, Sequence
from braid.engine.admission import is_idle_work
from braid.errors import EngineError
from braid.runtime.ranks.balancer import Balancer
from braid.runtime.ranks.group import Ranks

_SLACK = 4  # a replica with a sequence's prefix may have this many more than twice the sequences of the idlest


@dataclass(eq=False)
class _Replica:
    """One engine, and what is kept for it while its thread is in a step."""

    engine: Engine
    metrics: dict[str, float]  # as of when it was last between steps
    sequences: set[Sequence] = field(default_factory=set)  # all that were routed to it and are still open
    arrivals: list[Sequence] = field(default_factory=list)  # those of them that the engine has yet to be given
    advanced: list[Sequence] | None = None  # the result of a step that has not been reported
    priorities: list[int] = field(default_factory=list)  # of `sequences`, sorted

    def load(self, priority: int) -> int:
        """Returns the number of its sequences that do not give way to one of this priority."""
        return bisect_right(self.priorities, priority)


class Replicas:
    """An `EngineLike` that routes each sequence to one of several engines, and steps them all at once."""

    def __init__(self, engines: list[Engine], ranks: Ranks, balancer: Balancer | None) -> None:
        self._replicas = [_Replica(engine, engine.metrics()) for engine in engines]
        self._ranks = ranks
        self._balancer = balancer
        self._in_lockstep = engines[0].in_lockstep
        self._stepping: set[_Replica] = set()  # only their own threads may touch their engines
        self._changed = threading.Condition()  # notified when `_stepping` or `_has_ended` changes
        self._step_end = threading.Barrier(len(engines) if self._in_lockstep else 1)
        self._error: Exception | None = None  # the first that a step raised
        self._has_ended = False
        self._may_have_lost_report = False
        ranks.on_end(self._end)
        for replica in self._replicas:
            threading.Thread(target=self._run, args=(replica,), name="braid-replica", daemon=True).start()

    @property
    def has_work(self) -> bool:
        if self._has_ended:
            return False
        if self._stepping or self._may_have_lost_report or self._reporting_replicas():
            return True
        return any(self._wait_for_engine(replica).has_work for replica in self._replicas)

    @property
    def accepted_by_position(self) -> list[int]:
        by_replica = [replica.engine.accepted_by_position for replica in self._replicas]
        return [sum(counts) for counts in zip(*by_replica, strict=True)]

    def add(self, sequence: Sequence) -> None:
        """Routes a sequence to the replica that has most of its prefix, unless that is far busier than another.

        Only sequences of its own priority or a better one make a replica busy. Idle work is in no hurry, and always
        goes where its prefix is.
        """

        def merit(replica: _Replica) -> tuple[int, int, int]:
            cache = replica.engine.cache
            num_cached = cache.num_reusable(sequence.key_ids, sequence.first_logit_position, sequence.cache_salt)
            return num_cached, -replica.load(sequence.priority), -len(replica.sequences)

        eligible = self._replicas
        if not is_idle_work(sequence):
            max_load = 2 * min(replica.load(sequence.priority) for replica in eligible) + _SLACK
            eligible = [replica for replica in eligible if replica.load(sequence.priority) <= max_load]
        chosen = max(eligible, key=merit)
        chosen.sequences.add(sequence)
        chosen.arrivals.append(sequence)
        insort(chosen.priorities, sequence.priority)

    def finish(self, sequence: Sequence, reason: str) -> None:
        """Ends a sequence, once its replica is between steps."""
        for replica in self._replicas:
            if sequence in replica.sequences:
                self._wait_for_engine(replica).finish(sequence, reason)
                replica.sequences.remove(sequence)
                del replica.priorities[replica.load(sequence.priority) - 1]

    def step(self) -> list[Sequence]:
        """Starts a step on each idle replica that has work, and returns the sequences that have advanced.

        It returns when any replica has ended a step, or in lockstep when all have.
        """
        if self._may_have_lost_report and not self._has_ended:
            return self._report_everything()
        due = self._due_replicas()
        self._refresh_metrics()
        with self._changed:
            if not self._has_ended:
                self._stepping.update(due)
            self._changed.notify_all()
            self._changed.wait_for(self._can_report)
            reporting = self._reporting_replicas()
        if self._has_ended:
            self._ranks.close()  # waits until they are gone
            raise EngineError(str(self._error or self._ranks.failure)) from self._error

        advanced = []
        for replica in reporting:
            assert replica.advanced is not None
            # A sequence may have been finished from outside since the step.
            advanced += [sequence for sequence in replica.advanced if sequence in replica.sequences]
            replica.advanced = None
        return advanced

    def restart(self, sequences: list[Sequence]) -> list[Sequence]:
        """Recovers from an interrupt without waiting, since steps run on other threads and come to no harm.

        The interrupt may have lost a step's report, so the next `step` reports every sequence.
        """
        self._may_have_lost_report = True
        return []

    def reset_prefix_cache(self) -> None:
        for replica in self._replicas:
            self._wait_for_engine(replica).reset_prefix_cache()

    def metrics(self) -> dict[str, float]:
        """Returns the sums over all replicas, but the mean of their caches' usage. It waits for no step."""
        self._refresh_metrics()
        by_replica = [replica.metrics for replica in self._replicas]
        totals = {name: sum(metrics[name] for metrics in by_replica) for name in by_replica[0]}
        totals["num_requests_waiting"] += sum(len(replica.arrivals) for replica in self._replicas)
        totals["kv_cache_usage_perc"] = fmean(metrics["kv_cache_usage_perc"] for metrics in by_replica)
        return totals

    def _run(self, replica: _Replica) -> None:
        """Runs on a replica's thread: takes a step each time that it is put in `_stepping`, until the ranks end."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: replica in self._stepping or self._has_ended)
                if replica not in self._stepping:
                    return
            try:
                replica.advanced = replica.engine.step()
                is_leader = self._step_end.wait() == 0  # true on one of the threads that meet here
                if is_leader and self._balancer:
                    self._balancer.step()
            except Exception as error:
                self._error = self._error or error
                self._step_end.abort()
                self._ranks.close()
            with self._changed:
                self._stepping.remove(replica)
                self._changed.notify_all()

    def _end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _wait_for_engine(self, replica: _Replica) -> Engine:
        """Returns a replica's engine once it is between steps and has been given its arrivals."""
        with self._changed:
            self._changed.notify_all()  # in case an interrupt came before its thread was woken
            self._changed.wait_for(lambda: replica not in self._stepping)
        while replica.arrivals:
            replica.engine.add(replica.arrivals.pop(0))
        return replica.engine

    def _refresh_metrics(self) -> None:
        for replica in self._replicas:
            if replica not in self._stepping:
                replica.metrics = self._wait_for_engine(replica).metrics()

    def _due_replicas(self) -> list[_Replica]:
        """Returns the replicas that should start a step. In lockstep, those without work join with an empty batch."""
        idle = [replica for replica in self._replicas if replica not in self._stepping and replica.advanced is None]
        if not self._in_lockstep:
            return [replica for replica in idle if self._wait_for_engine(replica).has_work]
        # One replica's idle work would lengthen the steps of all.
        schedulers = [self._wait_for_engine(replica).scheduler for replica in idle]
        has_requests = any(scheduler.has_requests for scheduler in schedulers)
        for scheduler in schedulers:
            scheduler.defers_idle_work = has_requests
        return idle

    def _reporting_replicas(self) -> list[_Replica]:
        """Returns the replicas that have ended a step which has not been reported."""
        return [replica for replica in self._replicas if replica.advanced is not None and replica not in self._stepping]

    def _can_report(self) -> bool:
        if not self._stepping:
            return True
        return not self._in_lockstep and bool(self._reporting_replicas())

    def _report_everything(self) -> list[Sequence]:
        """Waits for all steps under way, and returns every open sequence in place of their reports."""
        for replica in self._replicas:
            self._wait_for_engine(replica)
            replica.advanced = None
        self._may_have_lost_report = False
        return [sequence for replica in self._replicas for sequence in replica.sequences]
