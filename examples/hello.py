"""Each rank greets the next: fabricctl run -n 4 python examples/hello.py"""

import asyncio
import sys

import nodefabric


async def main() -> None:
    async with nodefabric.join() as ep:
        await ep.send((ep.rank + 1) % ep.size, f"hello from {ep.address}".encode())
        message = await ep.recv()
        # In one write, which `print` is not under `python -u`, as not every launcher keeps lines whole.
        sys.stdout.write(f"rank {ep.rank} heard rank {message.rank} say: {bytes(message.data).decode()}\n")


asyncio.run(main())
