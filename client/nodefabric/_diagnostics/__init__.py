"""What a process tells `fabricctl why` about its waits."""
