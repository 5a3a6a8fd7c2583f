"""From a tool's JSON schema to the grammar of its arguments.

llguidance can compile a schema itself, but it fixes the order of an object's properties, writes
only JSON, and refuses a whole schema for one bad keyword.
"""
