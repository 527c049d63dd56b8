"""What both backends compile: the arithmetic, the division of work into runs, and the glue to Numba."""
