"""Shuffle a table among Dask workers that talk over the fabric.

python examples/dask_shuffle.py                   # on a cluster of its own, on this node
python examples/dask_shuffle.py fabric://a:8786   # on a running scheduler
"""

import sys

import dask.datasets
from distributed import Client


def main() -> None:
    if sys.argv[1:]:
        client = Client(sys.argv[1])
    else:
        client = Client(protocol="fabric://", n_workers=2, dashboard_address="127.0.0.1:0")
    with client:
        table = dask.datasets.timeseries(end="2000-01-05", seed=0)
        rows = table.shuffle("name").map_partitions(len).compute()
        print(f"{rows.sum()} rows shuffled among", *client.nthreads())


if __name__ == "__main__":
    main()
