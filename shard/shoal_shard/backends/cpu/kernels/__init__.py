"""The CPU kernels.

Every output element is computed by one task, in an order that depends on nothing but its own row.
So a result is the same, bit for bit, in any batch, at any chunk size and on any number of threads.
"""
