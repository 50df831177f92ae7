"""The name by which a launcher starts the agent on another host."""

import asyncio

from fabricctl.launch.agent import main

asyncio.run(main())
