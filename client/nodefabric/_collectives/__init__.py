"""Collective operations on spans of bytes, for MPI, joined endpoints and PyTorch alike.

A *schedule* is one rank's part in a collective, written as a generator (see `schedule`). `algorithms` has one
for each collective, `tracing` compiles them into cached plans, and `team` runs them on an endpoint:

    team = Team(core, contacts, rank, context, "world")
    run = team.begin("allreduce")
    schedule = algorithms.allreduce(run, borrow(source), borrow(target, True), numeric("sum", "f8"))
    run.complete(schedule)  # blocks; or `run.start(schedule)`, which gives a request of the core
"""
