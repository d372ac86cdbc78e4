"""The code that Numba compiles. Only `arguments` and `job` may be imported before a kernel has to be compiled.

A kernel is a function of (its arguments, the number of a unit of work). Units run in any order, on any thread.
Nothing checks bounds, and a load may reach a vector or two outside an array: `aligned_zeros` leaves room for that.
"""
