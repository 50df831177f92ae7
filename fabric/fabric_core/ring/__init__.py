"""What travels between a client and its daemon: the arena, its rings and their records."""
