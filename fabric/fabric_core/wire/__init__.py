"""What travels between nodes: frames and the handshake."""
