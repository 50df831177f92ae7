"""Runs the agent. Launchers of every release start it on other hosts by this module's name."""

import asyncio

from fabricctl.launch.agent import main

asyncio.run(main())
