"""A Dask client that runs the jobs named on its input, and prints each one's time and digest."""

import json
import sys
import time

import dask.dataframe
import numpy
import pandas
from distributed import Client, wait

PARTITIONS = 8


def make_rows(number, rows):
    random = numpy.random.default_rng(number)
    return pandas.DataFrame({name: random.integers(1 << 40, size=rows) for name in ("key", *"stuvwxy")})


def digest_of(frame):
    """The same for the same rows in any order."""
    return pandas.Series(
        [int(pandas.util.hash_pandas_object(frame, index=False).sum()) % (1 << 62), len(frame)]
    )


def shuffle(client, rows):
    """Rows of 64 bytes, of which half change nodes."""
    parts = [
        client.submit(make_rows, number, rows // PARTITIONS, workers=["ab"[number % 2]], pure=False)
        for number in range(PARTITIONS)
    ]
    wait(parts)
    table = dask.dataframe.from_delayed(parts, meta=make_rows(0, 0), verify_meta=False)
    start = time.perf_counter()
    shuffled = table.shuffle("key", shuffle_method="p2p").persist()
    wait(shuffled)
    seconds = time.perf_counter() - start
    return seconds, shuffled.map_partitions(digest_of, meta=(None, "int64")).compute().tolist()


def exchange(client, megabytes):
    """Each worker fetches this much from the other, in arrays of 8 MB, and does next to nothing with it."""
    places = ["ab", "ba"] * (megabytes // 8)
    blocks = [client.submit(numpy.arange, 1_000_000, workers=[here], pure=False) for here, _ in places]
    wait(blocks)
    start = time.perf_counter()
    sums = [
        client.submit(numpy.sum, block, workers=[there])
        for block, (_, there) in zip(blocks, places, strict=True)
    ]
    total = int(sum(client.gather(sums)))
    return time.perf_counter() - start, total


def tasks(client, count):
    """Tasks that do nothing, so that all the time goes on small messages and the scheduler."""
    start = time.perf_counter()
    total = client.submit(sum, client.map(abs, range(count), pure=False)).result()
    return time.perf_counter() - start, total


if __name__ == "__main__":
    with Client(sys.argv[1], timeout=120) as client:
        client.wait_for_workers(2)
        for line in sys.stdin:
            job, arguments = json.loads(line)
            print(json.dumps(globals()[job](client, **arguments)), flush=True)
