"""mpi_stream.py BYTES: rank 0 sends without end, and rank 1 prints when each message is whole."""

import sys
import time
from collections import deque

from mpi4py import MPI

comm = MPI.COMM_WORLD
start = comm.Irecv if comm.rank else comm.Isend
buffers = [bytearray(int(sys.argv[1])) for _ in range(16)]
window = deque((start(buffer, 1 - comm.rank), buffer) for buffer in buffers)
while True:
    request, buffer = window.popleft()
    request.Wait()
    window.append((start(buffer, 1 - comm.rank), buffer))
    if comm.rank:
        print(time.monotonic(), flush=True)
