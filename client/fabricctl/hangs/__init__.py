"""What is behind `fabricctl why`: from the waits of endpoints to findings, and to a screenful."""
