"""Compiled collectives on the simulated cluster: the real schedules, run by the real client library."""

from array import array
from types import SimpleNamespace

from fabric_core.limits import KIB, MILLISECOND
from fabric_core.native.memory import borrow
from nodefabric import PeerLost
from nodefabric._collectives import algorithms
from nodefabric._collectives.schedule import Reduction
from nodefabric._collectives.team import Team
from nodefabric._libnf.core import RECEIVE, SEND, Reducer
from simulation.cluster import Cluster
from simulation.world import Conditions, World, require

CONTEXT = 10
SUM = Reduction(Reducer.find("sum", "f8"), 8, commutative=True)


class Job:
    """A rank on each of `nodes`, which are numbers of machines."""

    def __init__(self, world, nodes):
        self.world = world
        self.cluster = Cluster(world, max(nodes) + 1)
        self.ranks = [self.cluster.open(self.cluster.machines[n], f"rank{r}") for r, n in enumerate(nodes)]
        self.cluster.settle()
        self.teams = []
        for rank, program in enumerate(self.ranks):
            program.core.enrol([each.address for each in self.ranks])
            self.teams.append(Team(program.core, program.core.ranks, rank, CONTEXT, "the job"))

    def start(self, rank, schedule_of):
        """The part has a `request` once its rank has come to it."""
        part = SimpleNamespace(program=self.ranks[rank], request=None)

        def begin():
            part.run = self.teams[rank].begin("collective")
            part.request = part.run.start(schedule_of(part.run, rank))

        part.program.do(begin)
        return part

    def wait(self, parts):
        def obstacle():
            waiting = (part for part in parts if not (part.request and part.request.finished))
            return next((f"the collective of {part.program}" for part in waiting if part.program.open), None)

        self.world.run_until(obstacle)

    def run(self, schedule_of):
        parts = [self.start(rank, schedule_of) for rank in range(len(self.ranks))]
        self.wait(parts)
        for part in parts:
            require(part.request.error is None, "{} raised {!r}", part.program, part.request.error)
        return [part.run.result for part in parts]


def _work(world, size):
    """A schedule for each rank, and a check of a rank's result."""
    count = world.random.choice((0, 1, 100, 1500, 9000, 17000 * size))
    kind = world.random.choice(("allreduce", "allreduce", "broadcast", "alltoall", "allgather"))
    count = count if kind in ("allreduce", "broadcast") else min(count, 9000)
    root, width = world.random.randrange(size), count * (size if kind == "alltoall" else 1)
    # Whole numbers add up exactly. What the first one's sum comes to depends on the order.
    sources = [
        array("d", [0.1 * 7.3**rank, *range(rank, rank + 3)]) * (width // 4 + 1) for rank in range(size)
    ]
    sources = [source[:width] for source in sources]
    targets = [source * (size if kind == "allgather" else 1) for source in sources]

    def schedule(executor, rank):
        source, target = borrow(sources[rank]), borrow(targets[rank], True)
        if kind == "allreduce":
            return algorithms.allreduce(executor, target if root % 2 else source, target, SUM)
        if kind == "broadcast":
            return algorithms.broadcast(executor, target, root)
        return (algorithms.alltoall if kind == "alltoall" else algorithms.allgather_into)(
            executor, source, target
        )

    def is_right(rank, others):
        result = targets[rank]
        if kind == "allreduce":
            exact = array("d", [sum(range(size))]) * len(result[1::4])
            return result[1::4] == exact and all(result == targets[other] for other in others)
        blocks = [source[rank * count : (rank + 1) * count] for source in sources]
        expected = {"broadcast": [sources[root]], "alltoall": blocks, "allgather": sources}[kind]
        return bytes(result) == b"".join(expected)

    return schedule, is_right


def collectives(seed, trace=None):
    """Collectives overlap on one node or two, while a rank is killed or stopped or a daemon restarts."""
    eager_limit = (64 * KIB, KIB, 0)[seed % 3]
    world = World(seed, Conditions(eager_limit=eager_limit, direct_rings=32, sloth=200), trace)
    size, pick = world.random.randint(2, 6), world.random.choice
    job = Job(world, [0, *(pick((0, 0, seed % 2)) for _ in range(size - 1))])
    victim, fault = pick(job.ranks), pick(("kill", "kill", "stop", "restart"))
    strikes = {
        "kill": victim.kill,
        "stop": victim.stop,
        "restart": lambda: victim.machine.restart(MILLISECOND),
    }
    for turn in range(4):
        works = [_work(world, size) for _ in range(pick((1, 1, 3)))]
        parts = [[None] * size for _ in works]
        if turn == 2:
            world.after(world.up_to(2000), strikes[fault])
        for rank in world.random.sample(range(size), size):
            world.run_for(world.up_to(300))
            for (schedule, _), row in zip(works, parts, strict=True):
                row[rank] = job.start(rank, schedule)
        if turn == 2 and fault == "stop":
            world.run_for(50 * MILLISECOND)
            _check_explained([part for row in parts for part in row if part.program is not victim])
            victim.resume()
        for (_, is_right), row in zip(works, parts, strict=True):
            job.wait(row)
            _check_results(row, is_right, victim)
    job.cluster.discard(CONTEXT, CONTEXT + 1)  # what the failed ones have left
    job.cluster.finish()
    return world.digest


def _check_explained(parts):
    """Whatever waits names a rank that it waits for, as `fabricctl why` would show."""
    for part in parts:
        pending = [each for each in part.program.core.pending() if each.label == part.run.label]
        explained = any(each.kind in (SEND, RECEIVE) and each.inspect()["peer"] for each in pending)
        require(part.request.finished or explained, "{} waits, and cannot say for what", part.program)


def _check_results(parts, is_right, victim):
    errors = {rank: part.request.error for rank, part in enumerate(parts) if part.program.open}
    succeeded = [rank for rank, error in errors.items() if error is None]
    for rank, error in errors.items():
        excused = victim.gone and isinstance(error, PeerLost) and error.address == victim.address
        require(error is None or excused, "promise 2: rank {} raised {!r}", rank, error)
        require(error or is_right(rank, succeeded), "rank {} has a wrong result", rank)
