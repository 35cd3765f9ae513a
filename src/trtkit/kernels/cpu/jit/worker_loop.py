"""Runs a program's launches in order, each spread by work stealing over the threads that happen to be awake.

The leader gives each thread a queue of consecutive tasks, so that each reads one stream of weights. A thread takes
tasks from the front of its own queue, then from the back of others'. Only a thread that holds a task is waited for.
A queue is one word: its front task in the high half, and its end in the low half.
"""

from __future__ import annotations

from typing import NamedTuple

from trtkit.kernels.cpu.jit.language import (
    Address,
    Longs,
    atomic_add,
    atomic_read,
    atomic_write,
    compare_and_swap,
    invoke,
    kernel,
    pause,
)

# Places on the board that threads share, in words. What one thread writes has cache lines of its own.
LINE = 16
IN_STEP, CURRENT, DONE, QUEUES = range(0, 4 * LINE, LINE)
# The words of a launch: its machine code, its arguments, which counter, and the tasks for each unit of that.
CODE, ARGUMENTS, COUNTER, TIMES = range(4)
LAUNCH_WORDS = 4

SPINS = 2000  # some tens of microseconds, after which a waiting thread offers its core to others
LINGER = SPINS + 4000  # a millisecond or two, which bridges the Python between steps
NEIGHBOURS = 4  # queues that a worker looks at; if all looked at all, many cores would fight over them


class ThreadTeam(NamedTuple):
    board: Longs
    launches: Longs  # [launches, LAUNCH_WORDS]
    threads: int
    yield_core: Address  # the system's call that lets another thread run


@kernel
def _work(team: ThreadTeam, thread: int, reach: int) -> None:
    finished = 0
    for distance in range(min(reach, team.threads)):
        queue = team.board + (QUEUES + LINE * ((thread + distance) % team.threads))
        while True:
            bounds = atomic_read(queue)
            front, back = bounds >> 32, bounds & 0xFFFFFFFF
            if front == back:
                break
            if compare_and_swap(queue, bounds, bounds - 1 if distance else bounds + (1 << 32)):
                # The launch cannot change while this thread has tasks to report.
                launch = team.launches + team.board[CURRENT] * LAUNCH_WORDS
                invoke(launch[CODE], (launch[ARGUMENTS], back - 1 if distance else front, thread))
                finished += 1
    if finished:
        atomic_add(team.board + DONE, finished)


@kernel
def _wait(team: ThreadTeam, waited: int) -> None:
    if waited < SPINS:
        pause()
    else:
        invoke(team.yield_core, ())


@kernel
def lead(_: int, thread: int, team: ThreadTeam, counts: Longs, launch_count: int) -> None:
    for index in range(launch_count):
        launch = team.launches + index * LAUNCH_WORDS
        tasks = counts[launch[COUNTER]] * launch[TIMES]
        if tasks <= 1 or team.threads == 1:
            for task in range(tasks):
                invoke(launch[CODE], (launch[ARGUMENTS], task, thread))
            continue
        team.board[CURRENT], team.board[DONE] = index, 0
        for member in range(team.threads):
            front, back = tasks * member // team.threads, tasks * (member + 1) // team.threads
            atomic_write(team.board + (QUEUES + LINE * member), front << 32 | back)
        _work(team, thread, team.threads)
        waited = 0
        while atomic_read(team.board + DONE) < tasks:
            _wait(team, waited)
            waited += 1


@kernel
def follow(_: int, thread: int, team: ThreadTeam) -> None:
    """Works until no step has run for a while."""
    waited = 0
    while waited < LINGER or atomic_read(team.board + IN_STEP):
        bounds = atomic_read(team.board + (QUEUES + LINE * thread))
        if bounds >> 32 != bounds & 0xFFFFFFFF:
            _work(team, thread, NEIGHBOURS)
            waited = 0
        else:
            _wait(team, waited)
            waited += 1
