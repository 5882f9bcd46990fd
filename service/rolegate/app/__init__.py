"""What the service does, with no transport. A "door" is a way in: gRPC, or the embedded engine.

Apart from checks, operations take and return the messages of `rolegate.v1`, which are the contract
at every door.
"""
