"""Solves one system on all ranks, and again on each alone."""

import numpy as np
from petsc4py import PETSc

SIDE = 60


def solve(comm):
    matrix = PETSc.Mat().createAIJ(SIDE * SIDE, nnz=5, comm=comm)
    for row in range(*matrix.getOwnershipRange()):
        matrix[row, row] = 4
        for column in (row - SIDE, row - 1, row + 1, row + SIDE):
            if 0 <= column < SIDE * SIDE:
                matrix[row, column] = -1
    matrix.assemble()
    solution, load = matrix.createVecs()
    load.array = np.sin(np.arange(*load.getOwnershipRange()))
    solver = PETSc.KSP().create(comm)
    solver.setOperators(matrix)
    solver.setType("cg")
    solver.setTolerances(rtol=1e-12)
    solver.solve(load, solution)
    return solution.array.copy(), slice(*solution.getOwnershipRange())


own, rows = solve(PETSc.COMM_WORLD)
np.testing.assert_allclose(own, solve(PETSc.COMM_SELF)[0][rows], atol=1e-9)
PETSc.Sys.Print(f"the serial answer on {PETSc.COMM_WORLD.size} ranks")
