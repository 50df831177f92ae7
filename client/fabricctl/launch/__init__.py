"""What `fabricctl run` is made of: a launcher, and on each host a keeper that owns the processes."""
