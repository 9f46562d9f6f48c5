"""Running a program on several threads, none of which holds the GIL.

Each worker has a mailbox, whose state is IDLE (spinning), ASLEEP, a run's address (offered) or
that address plus 1 (taken). A caller offers its run to free workers, so callers share the pool
without a lock; it works too, then takes back the offers that nobody took up. Between steps, threads
wait for a count of ended tasks and not for each other. So a worker that is slow to wake, or
missing, delays nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ... import system
from ...jit.ir import BIT, I32, I64, POINTER, Function, Module, Value, Variable
from ..target.caches import CACHE_LINE
from .records import Kernel, Record, Table, size_of
from .task import CONDITION, STOPPED, Context

_IDLE, _ASLEEP = 0, 1
_SPIN_MICROSECONDS = 300  # bridges the Python between two calls, which a wake-up would double
_POLL_MICROSECONDS = 100_000  # each look for a signal may wait 5 ms for the GIL
_SHARES = 32  # a thread starts on its own share of the tasks, so its data stays in its cache


SCRATCH_BYTES = 16 << 20  # that a thread keeps, of which the system backs only what is touched
MAILBOX_BYTES = 2 * CACHE_LINE
MAX_ARGUMENTS = 128
ZERO_SLOT, WORKSPACE_SLOT, FIRST_SLOT = range(3)
_STEP_SHIFT = 40  # a share's counter holds a step's number above the tasks taken in that step


class ProgramHead(NamedTuple):
    """Its steps' heads follow."""

    steps: int
    threads: int
    scratch: int
    workspace: int
    unlock: int  # whether it is long enough to be worth releasing the GIL
    # OpenMP's functions, to run on the threads of the caller's own library; or 0.
    team_run: int
    team_seat: int
    team_size: int


class StepHead(NamedTuple):
    task: Kernel
    tasks: int
    threads: int
    mask: int  # tasks are skipped unless these bits of the status are as `wanted`
    wanted: int
    bindings: Table  # their number, then each one's slot and offset
    record: Table


class Pool(NamedTuple):
    """The process's threads."""

    seats: int
    forks: int
    main_thread: int  # its ident
    mailboxes: int  # one for each seat; seat 0 is the caller's, and has no worker
    interrupted: int  # InterruptedError


class Mailbox(NamedTuple):
    """One seat's state, padded so that no two share a pair of cache lines."""

    state: int
    lock: int  # which the worker sleeps on
    scratch: int  # 0 while a thread has it
    seat: int


class _Run(NamedTuple):
    """One run of a program, on the caller's stack."""

    program: int
    pool: int
    slots: int
    scratch: int  # the caller's
    counters: int  # a cache line for the tasks that have ended, then one for each share
    status: int
    thread_state: int  # the caller's, while it has released the GIL
    polled: int  # when signals were last looked for, in microseconds; 0 if they never are


def generate_scheduler(module: Module) -> None:
    _generate_should_stop(module)
    _generate_work(module)
    _generate_help(module)
    _generate_worker(module)
    _generate_run(module)


def _microseconds(function: Function) -> Value:
    now = function.reserve(I64, 2)
    function.call(I32, system.CLOCK_FUNCTION, now, function.constant(1, I32))
    return now.load() * 1_000_000 + (now + 8).load(I32).to(I64) // 1000


def _has_passed(start: Value, now: Value, microseconds: int) -> Value:
    return (now - start > microseconds) | (now < start)  # the clock may be set back


def _pause(function: Function, turn: Value) -> Value:
    """Waits a moment. Now and then gives up the core, and says that it did."""
    if system.architecture() == "x86_64":
        function.call(None, "llvm.x86.sse2.pause")
    yielded = (turn & 255).equals(255)
    with function.when(yielded, rarely=True):
        function.call(I32, system.YIELD_FUNCTION)
    return yielded


@contextmanager
def _default_rounding(function: Function) -> Iterator[None]:
    """IEEE's defaults on every thread, whatever the caller has set, and its own mode after."""
    if system.architecture() == "x86_64":
        saved, default = function.reserve(I32), function.reserve(I32)
        default.store(function.constant(0x1F80, I32))
        function.call(None, "llvm.x86.sse.stmxcsr", saved)
        function.call(None, "llvm.x86.sse.ldmxcsr", default)
        yield
        function.call(None, "llvm.x86.sse.ldmxcsr", saved)
    elif system.architecture() == "aarch64":
        saved = function.call(I64, "llvm.aarch64.get.fpcr")
        function.call(None, "llvm.aarch64.set.fpcr", 0)
        yield
        function.call(None, "llvm.aarch64.set.fpcr", saved)
    else:
        yield


def _generate_should_stop(module: Module) -> None:
    """On the main thread, runs Python's signal handlers now and then.

    No other thread may take the GIL here: at exit, that would end it under its own workers.
    """
    function = Function(module, "should_stop", I64, POINTER, I64)
    address, caller = function.arguments
    run = Record(_Run, address)
    with function.when((run.at("status").acquire() & STOPPED).differs(0)):
        function.give(1)
    with function.when(caller.equals(0) | run.polled.equals(0)):
        function.give(0)
    now, pool = _microseconds(function), Record(Pool, run.pointer("pool"))
    with function.when(~_has_passed(run.polled, now, _POLL_MICROSECONDS)):
        function.give(0)
    run.at("polled").store(now)
    forks = pool.forks
    function.call(None, "PyEval_RestoreThread", run.pointer("thread_state"))
    raised = function.call(I32, "PyErr_CheckSignals").differs(0)
    orphaned = pool.forks.differs(forks)  # a handler forked, and the workers' tasks are lost
    with function.when(orphaned & ~raised):
        function.call(None, "PyErr_SetNone", pool.pointer("interrupted"))
    function.call(POINTER, "PyEval_SaveThread")
    with function.when(raised | orphaned):
        run.at("status").update("or", STOPPED)
    function.give((raised | orphaned).to(I64))


def _generate_work(module: Module) -> None:
    """`work(run, seat, scratch)` goes through a whole program. Seat 0 is the caller's."""
    function = Function(module, "work", None, POINTER, I64, POINTER)
    address, seat, scratch = function.arguments
    run, caller = Record(_Run, address), seat.equals(0).to(I64)
    program, ended = Record(ProgramHead, run.pointer("program")), run.pointer("counters")
    arguments, status = function.reserve(I64, MAX_ARGUMENTS), run.at("status")
    due = Variable(seat.like(0))  # the tasks of all earlier steps
    context = Record.on_stack(
        function,
        Context,
        arguments=arguments,
        status=status,
        should_stop=function.address_of("should_stop"),
        run=address,
        is_caller=caller,
    )

    def should_stop() -> Value:
        return function.call(I64, "should_stop", address, caller).differs(0)

    with _default_rounding(function), function.repeat() as leave_program_if:
        with function.loop(0, program.steps) as number:
            step = Record(StepHead, program.end + number * size_of(StepHead))
            turn, done = Variable(seat.like(0)), Variable(seat.like(0))
            with function.when(seat.equals(0) | (step.threads > 1)):
                _bind(step.table("bindings"), run.pointer("slots"), arguments)
                context.at("record").store(step.table("record"))
                with function.repeat() as leave_if:
                    leave_if(ended.acquire() >= due.value)
                    turn.value += 1
                    with function.when(_pause(function, turn.value)):
                        leave_program_if(should_stop())
                with _claims(step, number, seat, ended + CACHE_LINE) as task:
                    leave_program_if(should_stop())
                    with function.when((status.acquire() & step.mask).equals(step.wanted)):
                        function.call(None, step.task, context.address, task, scratch)
                    done.value += 1
            with function.when((done.value > 0) & (number + 1 < program.steps)):
                ended.update("add", done.value)
            due.value += step.tasks
        leave_program_if(function.constant(1, BIT))


def _bind(bindings: Value, slots: Value, arguments: Value) -> None:
    with bindings.function.loop(0, bindings.load()) as i:
        slot, offset = ((bindings + (i * 16 + at)).load() for at in (8, 16))
        (arguments + i * 8).store((slots + slot * 8).load() + offset)


@contextmanager
def _claims(step: Record, number: Value, seat: Value, counters: Value) -> Iterator[Value]:
    """A loop over the tasks that this thread wins: from its own share, then from the others'.

    No counter is ever reset. One that names an earlier step has given nothing out yet, and one that
    names a later step tells a thread that has fallen behind that this step is over.
    """
    function, shares, tag = seat.function, step.threads.at_most(_SHARES), number << _STEP_SHIFT
    with function.loop(seat, seat + shares) as turn:
        share = turn % shares
        counter, first = counters + share * CACHE_LINE, share * step.tasks // shares
        count = (share + 1) * step.tasks // shares - first
        with function.repeat() as leave_if:
            seen = counter.acquire()
            taken = (seen - tag).at_least(0)
            leave_if(taken >= count)
            with function.when(counter.replace(seen, tag + taken + 1)):
                yield first + taken


def _generate_worker(module: Module) -> None:
    function = Function(module, "worker", None, POINTER)
    mailbox = Record(Mailbox, function.arguments[0])
    state = mailbox.at("state")
    turn, since = Variable(function.constant(0)), Variable(_microseconds(function))
    with function.repeat():
        run = state.acquire()
        with function.when(run.differs(_IDLE)), function.when(state.replace(run, run + 1)):
            function.call(None, "help", run.to(POINTER), mailbox.seat)
            state.release(_IDLE)
            turn.value, since.value = function.constant(0), _microseconds(function)
        turn.value += 1
        with function.when(_pause(function, turn.value)):
            tired = _has_passed(since.value, _microseconds(function), _SPIN_MICROSECONDS)
            with function.when(tired), function.when(state.replace(_IDLE, _ASLEEP)):
                wait = function.constant(1, I32)
                function.call(I32, "PyThread_acquire_lock", mailbox.pointer("lock"), wait)
                since.value = _microseconds(function)


class _Scratch:
    """A seat's own scratch. If that is too small or is taken, new memory, or null.
    Kernels may read a vector past what they asked for."""

    def __init__(self, mailbox: Record, size: Value) -> None:
        function, self.place = size.function, mailbox.at("scratch")
        self.kept = function.choose(
            size > SCRATCH_BYTES - CACHE_LINE,
            lambda: size.like(0),
            lambda: self.place.update("xchg", 0),
        )
        self.memory = function.choose(
            self.kept.equals(0),
            lambda: function.call(POINTER, "PyMem_RawMalloc", size + 2 * CACHE_LINE).to(I64),
            lambda: self.kept,
        )
        self.address = ((self.memory + (CACHE_LINE - 1)) & -CACHE_LINE).to(POINTER)

    def give_back(self) -> None:
        function = self.kept.function
        with function.when(self.kept.differs(0)):
            self.place.release(self.kept)
        with function.when(self.kept.equals(0)):
            function.call(None, "PyMem_RawFree", self.memory.to(POINTER))


def _generate_help(module: Module) -> None:
    """`help(run, seat)` is a helper's part in a run, on a worker or on a thread of OpenMP's."""
    function = Function(module, "help", None, POINTER, I64)
    run, seat = Record(_Run, function.arguments[0]), function.arguments[1]
    mailbox = _mailbox(Record(Pool, run.pointer("pool")), seat)
    scratch = _Scratch(mailbox, Record(ProgramHead, run.pointer("program")).scratch)
    with function.when(scratch.memory.differs(0)):
        function.call(None, "work", run.address, seat, scratch.address)
        scratch.give_back()

    function = Function(module, "team_member", None, POINTER)
    run = Record(_Run, function.arguments[0])
    program = Record(ProgramHead, run.pointer("program"))
    seat = function.call(I32, program.team_seat).to(I64)
    with function.when(seat.equals(0)):
        function.call(None, "work", run.address, 0, run.pointer("scratch"))
    with function.when((seat > 0) & (seat < program.threads)):
        function.call(None, "help", run.address, seat)


def _generate_run(module: Module) -> None:
    """`run(pool, program, slots)`, with the GIL held. Gives a status; STOPPED has raised."""
    function = Function(module, "run", I64, POINTER, POINTER, POINTER)
    pool, program = Record(Pool, function.arguments[0]), Record(ProgramHead, function.arguments[1])
    slots = function.arguments[2]
    scratch = _Scratch(_mailbox(pool, 0), program.scratch + program.workspace)
    with function.when(scratch.memory.equals(0), rarely=True):
        function.call(POINTER, "PyErr_NoMemory")
        function.give(STOPPED)
    (slots + 8 * ZERO_SLOT).store(0)
    (slots + 8 * WORKSPACE_SLOT).store(scratch.address + program.scratch)
    counters = function.reserve(I64, (_SHARES + 3) * CACHE_LINE // 8) + CACHE_LINE
    with function.loop(0, program.threads.at_most(_SHARES) + 1) as line:
        (counters + line * CACHE_LINE).store(0)
    places = {"program": program.address, "pool": pool.address, "scratch": scratch.address}
    run = Record.on_stack(function, _Run, slots=slots, counters=counters, **places)

    on_team = function.choose(
        program.team_run.differs(0),
        lambda: function.call(I32, program.team_size).to(I64) >= program.threads,
        lambda: function.constant(0, BIT),
    )
    asked = _offer(pool, run, on_team.select(0, program.threads - 1))
    with function.when(program.unlock.differs(0)):
        # An ident is an unsigned long, which on Windows has 32 bits.
        ident = function.call(I32 if system.WINDOWS else I64, "PyThread_get_thread_ident")
        with function.when(ident.equals(pool.main_thread.to(ident.type))):
            run.at("polled").store(_microseconds(function))
        run.at("thread_state").store(function.call(POINTER, "PyEval_SaveThread"))
    with function.when(on_team):  # the whole team: for another size, OpenMP would end threads
        default = function.constant(0, I32)
        member = function.address_of("team_member")
        function.call(None, program.team_run, member, run.address, default, default)
    with function.when(~on_team):
        function.call(None, "work", run.address, 0, scratch.address)
    _collect(pool, run, asked)
    with function.when(program.unlock.differs(0)):
        function.call(None, "PyEval_RestoreThread", run.pointer("thread_state"))
    scratch.give_back()
    function.give(run.status & ~CONDITION)


def _mailbox(pool: Record, seat: Value | int) -> Record:
    return Record(Mailbox, pool.pointer("mailboxes") + seat * MAILBOX_BYTES)


def _offer(pool: Record, run: Record, helpers: Value) -> Value:
    """Offers the run to so many free workers. Gives the seat after the last that it tried."""
    function, offer = helpers.function, run.address.to(I64)
    wanted, asked = Variable(helpers), Variable(helpers.like(1))
    with function.repeat() as leave_if:
        leave_if(wanted.value.equals(0) | (asked.value >= pool.seats))
        mailbox = _mailbox(pool, asked.value)
        asked.value += 1
        with function.when(mailbox.at("state").replace(_IDLE, offer)):
            wanted.value -= 1
        with (
            function.when(mailbox.at("state").acquire().equals(_ASLEEP)),
            function.when(mailbox.at("state").replace(_ASLEEP, offer)),
        ):
            function.call(None, "PyThread_release_lock", mailbox.pointer("lock"))
            wanted.value -= 1
    return asked.value


def _collect(pool: Record, run: Record, asked: Value) -> None:
    """Returns once no worker has the run, or can come to have it."""
    function, offer = asked.function, run.address.to(I64)
    with function.loop(1, asked) as index:
        state, turn = _mailbox(pool, index).at("state"), Variable(index.like(0))
        with function.when(state.acquire().equals(offer)):
            state.replace(offer, _IDLE)
        with function.repeat() as leave_if:
            leave_if(state.acquire().differs(offer + 1))
            turn.value += 1
            with function.when(_pause(function, turn.value)):
                function.call(I64, "should_stop", run.address, 1)
