"""GPU kernels, which import only torch and triton.

None is specialised on the number of rows, so a new shape compiles nothing.
"""
