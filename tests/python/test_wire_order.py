"""Pipelined requests, deadlines, cancelling, and a client that does not read."""

import select
import threading
import time

import pytest

from daemons import eventually, memory_bytes, needs_plain_allocator
from wire import MEAN, MEAN_INPUTS, Wire, assert_error, endless, floats, frame, mean_of_two, pb


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture(params=["unix", "tcp"])
def wire(request, daemon):
    with Wire(getattr(daemon, request.param)) as connected:
        yield connected


def open_sequence(wire):
    """Sequence 1 of a cache with one head of size 1. Returns the cache's id."""
    layers = [{"kv_heads": 1, "head_dim": 1, "v_head_dim": 1}]
    shape = {"name": "x", "dtype": pb.FLOAT32, "page_size": 2, "layers": layers}
    cache = wire.do(open_cache=shape).cache.id
    wire.do(open_sequence={"sequence": 1, "cache": cache})
    return cache


def send_decode(wire, cache, value):
    """Begins step 1 and runs its layer, on a key of 0 and `value`. Returns the latter's id."""
    token = {"dtype": pb.FLOAT32, "shape": [1, 1, 1], "strides": [1, 1, 1]}
    attention = {"q": token, "k": token, "v": token | {"offset": 4}, "out": token}
    wire.send(begin_step={"step": 1, "cache": cache, "sequences": [1], "counts": [1]})
    return wire.send(
        floats(0, value), run_layer={"step": 1, "attention": attention | {"reply_payload_bytes": 4}}
    )


def test_whole_steps_can_be_sent_before_any_reply_is_read(wire):
    cache, expected = open_sequence(wire), {}
    for position in range(30):
        send_decode(wire, cache, 1000)
        wire.send(abort_step={"step": 1})
        expected[send_decode(wire, cache, position)] = position / 2
        wire.send(commit_step={"step": 1})
    for _ in range(30 * 6):
        reply = wire.receive()
        assert not reply.HasField("error")
        if reply.id in expected:
            assert memoryview(wire.payload).cast("f")[0] == pytest.approx(expected.pop(reply.id))
    assert not expected
    assert wire.do(get_sequence={"sequence": 1}).sequence.length == 30


def test_thousands_of_requests_in_one_write_are_each_answered_once(wire):
    numbers = range(100, 3100)
    stream = b"".join(frame(pb.Request(id=n, forward=mean_of_two()), MEAN_INPUTS) for n in numbers)
    writer = threading.Thread(target=wire.socket.sendall, args=[stream])
    writer.start()
    answers = [(wire.receive().id, wire.payload) for _ in numbers]
    writer.join()
    assert sorted(answers) == [(n, MEAN) for n in numbers]


def test_replies_overtake_a_long_job_which_can_be_cancelled(wire):
    job = wire.send(MEAN_INPUTS, forward=endless())
    assert wire.do(get_status={}).status.devices[0].jobs == 1
    wire.do(cancel={"request": job})
    reply = wire.receive()
    assert (reply.id, reply.error.code, wire.payload) == (job, pb.Error.CANCELLED, b"")
    wire.do(cancel={"request": job})
    wire.assert_usable()


def test_a_client_cannot_cancel_anothers_job(daemon, wire):
    job = wire.send(MEAN_INPUTS, forward=endless())
    with Wire(daemon.unix) as other:
        eventually(lambda: daemon.device()["jobs"] == 1)
        other.do(cancel={"request": job})
    time.sleep(0.1)
    assert wire.do(get_status={}).status.devices[0].jobs == 1


def test_a_deadline_stops_a_running_job(wire):
    reply = wire.ask(MEAN_INPUTS, forward=endless(), timeout_us=50_000)
    assert reply.error.code == pb.Error.DEADLINE_EXCEEDED
    wire.do(MEAN_INPUTS, forward=mean_of_two(), timeout_us=2**64 - 1)
    assert wire.payload == MEAN


def test_a_commit_that_waits_past_its_deadline_leaves_the_step_open(wire):
    send_decode(wire, open_sequence(wire), 5)
    assert not any(wire.receive().HasField("error") for _ in range(2))
    job = wire.send(MEAN_INPUTS, forward=endless(), timeout_us=500_000)
    wire.send(commit_step={"step": 1}, timeout_us=1)
    assert wire.receive().id == job
    assert_error(wire.receive(), "DEADLINE_EXCEEDED", "before the request's turn")
    assert wire.do(get_sequence={"sequence": 1}).sequence.length == 0
    wire.do(commit_step={"step": 1})
    assert wire.do(get_sequence={"sequence": 1}).sequence.length == 1


def flood(wire, request):
    """Sends `request` over and over until the daemon stops reading. Returns how many went whole."""
    stream, sent = request * 100, 0
    while select.select([], [wire.socket], [], 0.5)[1]:
        sent += wire.socket.send(stream[sent % len(stream) :])
        assert sent < 256 << 20, "the daemon reads without limit"
    return sent // len(request)


def test_a_client_that_does_not_read_is_not_read_from_and_loses_nothing(daemon):
    with Wire(daemon.unix) as wire, Wire(daemon.unix) as other:
        count = flood(wire, frame(pb.Request(id=9, get_status={})))
        other.assert_usable()
        assert count > 4096
        assert all(wire.receive().HasField("status") for _ in range(count))


@needs_plain_allocator
def test_unread_replies_take_bounded_memory_which_comes_back(daemon, wire):
    def taken():
        return memory_bytes(daemon.process.pid, "VmData") - idle

    idle = memory_bytes(daemon.process.pid, "VmData")
    forward = mean_of_two()
    forward.attention.reply_payload_bytes = 40 << 20
    flood(wire, frame(pb.Request(id=9, forward=forward), MEAN_INPUTS))
    assert 64 << 20 < taken() < 512 << 20
    wire.close()
    eventually(lambda: taken() < 32 << 20)
