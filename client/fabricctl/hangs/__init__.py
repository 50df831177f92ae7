"""The analysis behind `fabricctl why`: from what the endpoints wait for to the cause of a hang.

`survey` asks every node twice, and `graph` keeps the waits that are in both answers. For ranks of a real MPI
library, `symbols`, `sites` and `ranks` find the call and the line. `findings` and `odd_ones` look for each
kind of hang, `causes` drops mere consequences, and `view` prints the rest.
"""
