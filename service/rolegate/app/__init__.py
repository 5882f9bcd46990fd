"""What the service does, with no transport. gRPC and the embedded engine are doors onto it.

Apart from checks, operations take and return the messages of `rolegate.v1`, which are the contract
at every door.
"""
