"""What the service does, whether a call came by gRPC, by HTTP or as a function call.

Apart from checks, operations take and return the messages of `rolegate.v1`, so every transport has
the same contract. There is no SQL here: a handler calls an operation of `rolegate.store`.
"""
