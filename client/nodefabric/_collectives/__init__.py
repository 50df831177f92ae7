"""Collective operations on spans of bytes, for MPI, joined endpoints and PyTorch alike.

`algorithms` holds one schedule per collective, `tracing` compiles them, and `team` runs them on an endpoint:

    team = Team(core, contacts, rank, context, "world")
    run = team.begin("allreduce")
    schedule = algorithms.allreduce(run, borrow(source), borrow(target, True), numeric("sum", "f8"))
    run.complete(schedule)  # blocks; or `run.start(schedule)`, which gives a request of the core
"""
