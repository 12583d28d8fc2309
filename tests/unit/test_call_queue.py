"""How calls become batches. Events stand in for an engine's time, so nothing here depends on the machine's speed."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import EngineError, QueueFull
from pipeline.runtime import call_queue
from pipeline.runtime.call_queue import CallQueue, QueuedCall

HOUR, PATIENCE = 3600, 30


class Server:
    """It doubles numbers. While `held`, a first call keeps it busy, so that the others wait."""

    def __init__(self, sizes=(1, 4, 8), delay=HOUR, limit=100, held=True):
        self.batches, self.go, started = [], threading.Event(), threading.Event()

        def run(calls, size):
            if calls[0].feed == "first":
                started.set()
                assert self.go.wait(PATIENCE)
            else:
                self.batches.append((list(calls), size, threading.current_thread()))
            if any(call.feed == "bad" for call in calls):
                raise ValueError("bad")
            return [2 * call.feed for call in calls]

        self.queue = CallQueue(run, sizes, delay, limit)
        if held:
            self.first = self.put("first")
            assert started.wait(PATIENCE)

    def put(self, feed):
        return self.queue.submit(QueuedCall(feed, 1, None))

    def call(self, feed, rows, kind, blocking):
        call = QueuedCall(feed, rows, kind)
        return self.queue.run(call) if blocking else self.queue.submit(call).result(PATIENCE)

    def finish(self):
        self.go.set()
        self.queue.close()
        return [([call.feed for call in calls], size) for calls, size, _ in self.batches]


@pytest.mark.parametrize("blocking", [False, True])
def test_a_lone_caller_waits_for_nothing(blocking):
    server = Server(held=False)
    assert [server.call(n, 1, None, blocking) for n in (1, 2, 3)] == [2, 4, 6]
    assert {thread is threading.current_thread() for *_, thread in server.batches} == {blocking}


@pytest.fixture
def one_worker(monkeypatch):
    monkeypatch.setattr(call_queue, "_WORKERS", 1)


@pytest.mark.parametrize(("delay", "returning"), [(HOUR, 4), (0.01, 1)])
def test_callers_that_were_together_wait_for_each_other_at_most_the_delay(one_worker, delay, returning):
    server = Server(delay=delay)
    results = list(map(server.put, range(3)))
    server.go.set()
    server.first.result(PATIENCE)
    for later in ([3], range(4, 4 + returning)):  # the first caller is back, and then the others are
        for result in [*results, *map(server.put, later)]:
            result.result(PATIENCE)
    batches = server.finish()
    assert batches[-1] == (list(range(4, 4 + returning)), returning)
    assert delay < HOUR or len(batches) == 2


def test_a_batch_is_filled_up_to_a_tuned_size_unless_it_would_be_mostly_empty(one_worker):
    for count, want in ((3, [([0, 1], 2), ([2], 1)]), (5, [([0, 1, 2, 3, 4], 16)])):
        server = Server(sizes=(1, 2, 16), delay=0)
        list(map(server.put, range(count)))
        assert server.finish() == want


def test_a_fault_reaches_only_its_caller_and_a_cancelled_call_does_not_run(one_worker):
    server = Server()
    good, bad, gone, last = map(server.put, (1, "bad", 7, 2))
    assert gone.cancel()
    assert not any(7 in feeds for feeds, _ in server.finish())
    assert (good.result(0), str(bad.exception(0)), last.result(0)) == (2, "bad", 4)


def test_the_queue_is_bounded_and_closing_finishes_what_it_holds(one_worker):
    server = Server(limit=2)
    results = [server.put(1), server.put(2)]
    with pytest.raises(QueueFull, match="2 calls are waiting"):
        server.put(3)
    server.finish()
    assert [result.result(0) for result in results] == [2, 4]
    with pytest.raises(EngineError, match="closed"):
        server.put(4)
    server.queue.close()


def test_idle_workers_end_and_others_take_their_place(monkeypatch):
    monkeypatch.setattr(call_queue, "_IDLE_SECONDS", 0.01)
    server = Server(held=False)
    for number in range(4):
        assert server.put(number).result(PATIENCE) == 2 * number
        (worker := server.batches[-1][2]).join(PATIENCE)
        assert not worker.is_alive()


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 8), st.booleans()), min_size=1, max_size=60), st.sampled_from([0, 0.001]))
def test_each_of_many_threads_gets_its_own_result_from_a_batch_that_holds_it(calls, delay):
    server = Server(delay=delay)
    server.go.set()
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda n: server.call(n, *calls[n], blocking=n % 5), range(len(calls))))
    assert results == [2 * n for n in range(len(calls))]
    assert sorted(n for feeds, _ in server.finish() for n in feeds) == list(range(len(calls)))
    for batch, size, _ in server.batches:
        assert len({call.kind for call in batch}) == 1 and sum(call.rows for call in batch) <= size <= 8
