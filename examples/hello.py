"""Each rank greets the next: fabricctl run -n 4 python examples/hello.py"""

import asyncio

import nodefabric


async def main() -> None:
    async with nodefabric.join() as ep:
        await ep.send((ep.rank + 1) % ep.size, f"hello from {ep.address}".encode())
        message = await ep.recv()
        print(f"rank {ep.rank} heard rank {message.rank} say: {bytes(message.data).decode()}")


asyncio.run(main())
