"""The code that is compiled. Only modules that do not need Numba may be imported before a kernel has to be.

A kernel is a function of (its arguments, the number of a unit of work). Units run in any order, on any thread.
If it has a third parameter, that is the thread's own scratch memory.
Nothing checks bounds, and a load may reach a vector or two outside an array: `aligned_zeros` leaves room for that.
"""
