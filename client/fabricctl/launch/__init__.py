"""`fabricctl run`: a launcher on the user's machine, and on each host an agent that owns the ranks.

`launcher` decides when the job ends and with which status. It reaches each `agent` through a `site`, and the
two exchange `messages` over the agent's stdin and stdout. The agent serves `pmi` to MPICH's ranks, and starts
`job_daemons` if the job is to have private daemons.
"""
