"""Python runs a signal's handler on the main thread, and only between two of its instructions.

A signal that another thread receives, or that comes just as the main thread begins to wait, does
not interrupt that wait. So a main thread that must obey signals never waits for long at a time.
"""

LONGEST_WAIT_SECONDS = 0.5
