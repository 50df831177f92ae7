"""Links over reliable connections, whose NICs touch memory long after they were asked to."""

from collections import deque

from fabric_core.errors import NotAuthentic
from fabric_core.limits import KIB, MILLISECOND
from fabric_core.native.memory import allocate, borrow
from fabric_core.node.sending import Outgoing
from fabric_core.node.states import FINISHED, SUPPLIED, WITHDRAWN
from fabric_core.trunk.link import Link
from fabric_core.trunk.records import RecordReader, RecordWriter
from fabric_core.trunk.stream import FrameReader
from fabric_core.wire.frames import Frame
from fabric_core.wire.handshake import Dialler, Listener
from fabric_core.wire.header import CHUNK, HEADER
from simulation.world import require

DIAL_TIMEOUT = 100 * MILLISECOND
SEND_QUEUE = 96 * KIB


class Socket:
    """One end of a connection. Data waits out an outage, in order, as TCP's does. `None` is its end."""

    def __init__(self, daemon, rail):
        self.daemon = daemon
        self.world = daemon.world
        self.rail = rail
        self.far = None
        self.closed = False
        self.paused = False
        self.on_data = None
        self._arriving = deque()
        self._busy_until = 0

    def send(self, data):
        world = self.world
        self._busy_until = max(self._busy_until, world.now) + len(data or b"") // world.conditions.rate
        self.far._arriving.append(data)
        world.at(self._busy_until + world.delay(self.rail), self.far._arrive)

    def close(self):
        if not self.closed:
            self.closed = True
            self.send(None)

    def _arrive(self):
        until = self.world.cut_until(self.far.daemon.name, self.daemon.name, self.rail)
        if self.closed:
            return
        if until > self.world.now or self.paused:
            self.world.at(max(until, self.paused), self._arrive)
        elif not self.daemon.enter():
            self.close()
        else:
            self.on_data(self._arriving.popleft())


class Connection(Link):
    """Holds each frame until its NIC reads it, and then checks that nothing has changed the payload."""

    def __init__(self, socket, kind):
        super().__init__(f"r{socket.rail}", kind, 0, 0)
        self.socket = socket
        self.world = socket.world
        self._header = allocate(HEADER)
        self._posted = []
        self._reading = False
        socket.on_data = self._on_data

    def write(self, frame):
        frame.encode(self._header, 0)
        frame.hold()
        self._posted.append((frame, bytes(self._header), frame.memory, frame.start, frame.payload()))
        self.blocked = self._reading and self.gauge.in_flight > SEND_QUEUE

    def flush(self):
        lateness = self.world.up_to(self.world.conditions.lateness)
        if self._reading:
            return
        if lateness:
            self._reading = True
            self.world.after(lateness, self._read_late)
        else:
            self._read()

    def close(self):
        self.socket.close()
        self._take_posted()

    def _read_late(self):
        self._reading = self.blocked = False
        if not self.failure and self.socket.daemon.enter():
            self._read()
            self.request_flush()

    def _read(self):
        if frames := self._take_posted():
            self._transmit(frames)

    def _take_posted(self):
        posted, self._posted = self._posted, []
        for frame, _, memory, start, payload in posted:
            # A send that timed out has its buffer back. The receiver drops what is read of it from then on.
            state = isinstance(frame.owner, Outgoing) and frame.owner.state
            dropped = state is WITHDRAWN or (state in (SUPPLIED, FINISHED) and frame.acknowledged)
            sound = dropped or memory.read(start, len(payload)) == payload
            require(
                sound and frame.length == len(payload), "ownership: a frame was freed before its NIC read it"
            )
        for frame, *_ in posted:
            frame.let_go()
        return [header + payload for _, header, _, _, payload in posted]

    def _on_data(self, data):
        if data is None:
            self.fail("closed by the peer")
        else:
            self._receive(borrow(data))


class Tcp(Connection):
    """Cuts the stream anywhere."""

    def __init__(self, socket):
        super().__init__(socket, "tcp")
        self._reader = FrameReader(self)

    def recall(self):
        self._read()

    def _transmit(self, frames):
        self._send(b"".join(frames))

    def _send(self, data):
        while len(data) > HEADER and self.world.chance(0.3):
            cut = self.world.random.randrange(1, len(data))
            self.socket.send(data[:cut])
            data = data[cut:]
        self.socket.send(data)

    def _receive(self, data):
        self._reader.feed(data, 0, data.size)


class Sealed(Tcp):
    """An encrypted link of either kind. It seals each frame as it is written, and holds none."""

    def __init__(self, socket, kind, session):
        super().__init__(socket)
        self.kind = kind
        self.encrypted = True
        self._reader = RecordReader(session, self)
        self._writer = RecordWriter(session)
        self._sealed = []

    def write(self, frame):
        self._writer.add(frame)
        self._collect()
        self.blocked = self._reading and self.gauge.in_flight > SEND_QUEUE

    def _collect(self):
        self._sealed.append(self._writer.buffer.read(0, self._writer.end))
        self._writer.end = 0

    def _read(self):
        self._writer.finish()
        self._collect()
        data, self._sealed = b"".join(self._sealed), []
        if data:
            self._send(self.world.tamper(data))

    def _receive(self, data):
        try:
            super()._receive(data)
        except NotAuthentic as error:
            require(self.world.conditions.forgeries, "an honest record was refused: {}", error)
            self.fail(str(error))


class Rc(Connection):
    """Writes a chunk to its destination some time after asking for it. Only failing stops its NIC."""

    def __init__(self, socket):
        super().__init__(socket, "rc")
        self._landing = None

    def recall(self):
        if self.landings or any(payload for *_, payload in self._posted):
            self.fail("recalled")
        else:
            self._read()

    def is_landing(self, seq):
        return self.landings > 0 and self._landing.seq == seq

    def _transmit(self, frames):
        for frame in frames:
            self.socket.send(frame)

    def _receive(self, data):
        frame = Frame()
        frame.decode(data, 0)
        if frame.kind == CHUNK and self.land(frame):
            self._landing = frame
            self.landings = 1
            self.socket.paused = self.world.now + self.world.up_to(self.world.conditions.lateness)
            self.world.at(self.socket.paused, self._land, frame, data)
        else:
            self.deliver(frame)

    def _land(self, chunk, data):
        if not self.failure and self.socket.daemon.enter():
            self.landings = 0
            self.socket.paused = False
            chunk.memory.copy(chunk.start, data, HEADER, chunk.length)
            self.deliver(chunk)


class StreamRail:
    """Runs the handshake over a new connection. A listener never times out, so a proof may be very late."""

    def __init__(self, daemon, number, kind):
        self.daemon = daemon
        self.number = number
        self.kind = kind

    def _admit(self, agreement, socket, generation):
        if agreement.session is None:
            link = {"tcp": Tcp, "rc": Rc}[self.kind](socket)
        else:
            link = Sealed(socket, self.kind, agreement.session)
        return self.daemon.admit(agreement, link, generation)

    def dial(self, peer, done):
        daemon = self.daemon
        remote = daemon.world.machines[peer].daemon
        ours, theirs = Socket(daemon, self.number), Socket(remote, self.number)
        ours.far, theirs.far = theirs, ours
        theirs.on_data = lambda hello: remote.rails[self.number]._answer(theirs, hello)
        generation = daemon.generation()
        dialler = Dialler(daemon.world.keyring, daemon.greeting(peer, self.number))

        def welcomed(welcome):
            if welcome is None:
                ours.close()
                done("connection refused")
                return
            agreement, proof = dialler.finish(welcome)
            ours.send(proof)
            done(self._admit(agreement, ours, generation))

        def expire():
            if ours.on_data is welcomed and not ours.closed and daemon.enter():
                ours.close()
                done("no answer")

        ours.on_data = welcomed
        ours.send(dialler.hello)
        daemon.world.after(DIAL_TIMEOUT, expire)

    def _answer(self, socket, hello):
        daemon = self.daemon
        generation = daemon.generation()
        listener = Listener(daemon.world.keyring, hello, daemon.greet)

        def proved(proof):
            if proof is None:
                socket.close()
            else:
                self._admit(listener.finish(proof), socket, generation)

        socket.on_data = proved
        socket.send(listener.welcome)
