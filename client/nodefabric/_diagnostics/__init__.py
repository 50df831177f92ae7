"""Answers `fabricctl why` from inside a process: what each endpoint waits for, and at which line.

`waits` builds the report, `stacks` finds the program's lines, and `teams` names its communicators.
"""
