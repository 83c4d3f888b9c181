"""What a GPU does on several streams, with stand-ins that note who has waited for whom."""

from contextlib import contextmanager

import pytest
import torch

from groupdis.data import Feed, feed
from groupdis.ops._branches import Branches, branching
from tests.trainers import tiny


class Stream:
    """`done` holds all work that is sure to precede whatever is queued next."""

    def __init__(self, device=None):
        self.done = set()

    def wait_stream(self, other):
        self.done |= other.done

    wait_event = wait_stream

    def record(self, stream):
        self.done = set(stream.done)


@pytest.fixture
def streams(monkeypatch):
    """Gives the stack of streams, whose last is the current one."""
    stack = [Stream()]

    @contextmanager
    def entered(stream):
        stack.append(stream)
        yield
        stack.pop()

    stand_ins = {"Stream": Stream, "Event": Stream, "stream": entered}
    for name, value in (stand_ins | {"current_stream": lambda device=None: stack[-1]}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    return stack


@pytest.mark.parametrize("kind", ["default", "context", "paper_with_a_function"])
@pytest.mark.parametrize(("run_bytes", "resident"), [(1, True), (1 << 22, False), (1 << 30, True)])
def test_batches_built_in_runs_are_those_built_singly(
    kind, run_bytes, resident, streams, monkeypatch
):
    monkeypatch.setattr(feed, "_RUN_BYTES", run_bytes)
    source = tiny(kind).source
    singly, in_runs = Feed(source), Feed(source, resident=resident)
    in_runs._make_slots(overlap=True)
    for step in [0, 1, 7, 8, 63, 64, 65, 3, 3, 200]:
        torch.testing.assert_close(in_runs.load(step), singly.load(step), rtol=0, atol=0)


def test_a_slot_is_read_after_it_is_filled_and_filled_after_it_is_read(streams, monkeypatch):
    monkeypatch.setattr(feed, "_RUN_BYTES", 1 << 21)
    loader, (main,) = Feed(tiny().source), streams
    loader._make_slots(overlap=True)
    last_fill, reads = {}, {0: set(), 1: set()}

    def build(run, *buffers):
        assert streams[-1] is not main
        assert reads[run % 2] <= streams[-1].done
        last_fill[run % 2] = run, object()
        streams[-1].done.add(last_fill[run % 2])

    loader._build = build
    for step in [*range(20), 50, 2, 3, 9]:
        loader.load(step)
        run = step // loader._run
        assert last_fill[run % 2][0] == run
        assert last_fill[run % 2] in main.done
        reads[run % 2].add(read := object())
        main.done.add(read)


def test_branches_follow_what_came_before_and_precede_what_comes_after(streams):
    (main,), seen = streams, {}

    def work(name):
        seen[name] = set(streams[-1].done)
        streams[-1].done.add(name)

    def nested():
        work("outer")
        with Branches() as aside:
            aside(work, "inner")
            work("beside inner")

    with branching(main, [Stream() for _ in range(4)]):
        work("before")
        with Branches() as aside:
            aside(nested)
            aside(work, "second")
            work("main")
        work("after")
    assert seen["outer"] == seen["second"] == seen["main"] == {"before"}
    assert seen["inner"] == seen["beside inner"] == {"before", "outer"}
    assert seen["after"] == set(seen) - {"after"}
