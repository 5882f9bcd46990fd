"""What the service does, whichever transport a call came by: gRPC, HTTP or a function call.

Apart from checks, operations take and return the messages of `rolegate.v1`, which are the contract
at every transport.
"""
