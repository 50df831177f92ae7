"""What `fabricctl run` is made of: a launcher, and on each host an agent that owns the processes."""
