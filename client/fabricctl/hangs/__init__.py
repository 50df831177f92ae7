"""What is behind `fabricctl why`: from the testimony of endpoints to findings, and to a screenful."""
