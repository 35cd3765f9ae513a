"""Runs a program's stages in order, each spread over the threads that happen to be awake.

The leader deals each stage's tasks out as a run for each thread, so that each reads one stream of weights. A thread
takes tasks from the front of its own run, then from the back of others'. Only a thread that holds a task is waited for.
"""

from __future__ import annotations

from trtkit.kernels.cpu.jit.threads import CURRENT, DONE, IN_STEP, LINE, RUNS, STAGE_WORDS, Team
from trtkit.kernels.cpu.jit.vectors import (
    atomic_add,
    atomic_read,
    atomic_write,
    compare_and_swap,
    invoke,
    kernel,
    pause,
)
from trtkit.kernels.cpu.records import Longs

SPINS = 2000  # some tens of microseconds, after which a waiting thread offers its core to others
LINGER = SPINS + 4000  # a millisecond or two, which bridges the Python between steps
NEIGHBOURS = 4  # runs that a worker looks at; if all looked at all, many cores would fight over them


@kernel
def _work(team: Team, thread: int, reach: int) -> None:
    finished = 0
    for distance in range(min(reach, team.threads)):
        run = team.board + (RUNS + LINE * ((thread + distance) % team.threads))
        while True:
            bounds = atomic_read(run)
            front, back = bounds >> 32, bounds & 0xFFFFFFFF
            if front == back:
                break
            if compare_and_swap(run, bounds, bounds - 1 if distance else bounds + (1 << 32)):
                # The stage cannot change while this thread has tasks to report.
                stage = team.stages + team.board[CURRENT] * STAGE_WORDS
                invoke(stage[0], (stage[1], back - 1 if distance else front, thread))
                finished += 1
    if finished:
        atomic_add(team.board + DONE, finished)


@kernel
def _wait(team: Team, waited: int) -> None:
    if waited < SPINS:
        pause()
    else:
        invoke(team.yield_core, ())


@kernel
def lead(stage_count: int, thread: int, team: Team, counts: Longs) -> None:
    for index in range(stage_count):
        stage = team.stages + index * STAGE_WORDS
        tasks = counts[stage[2]] * stage[3]
        if tasks <= 1 or team.threads == 1:
            for task in range(tasks):
                invoke(stage[0], (stage[1], task, thread))
            continue
        team.board[CURRENT], team.board[DONE] = index, 0
        for member in range(team.threads):
            front, back = tasks * member // team.threads, tasks * (member + 1) // team.threads
            atomic_write(team.board + (RUNS + LINE * member), front << 32 | back)
        _work(team, thread, team.threads)
        waited = 0
        while atomic_read(team.board + DONE) < tasks:
            _wait(team, waited)
            waited += 1


@kernel
def follow(_: int, thread: int, team: Team) -> None:
    """Works until no step has run for a while."""
    waited = 0
    while waited < LINGER or atomic_read(team.board + IN_STEP):
        bounds = atomic_read(team.board + (RUNS + LINE * thread))
        if bounds >> 32 != bounds & 0xFFFFFFFF:
            _work(team, thread, NEIGHBOURS)
            waited = 0
        else:
            _wait(team, waited)
            waited += 1
