"""The proxy as a client of the server behind it.

The SDK's client is not used here: it buffers without limit, refuses a whole list for one odd entry,
and does not say which request a message belongs to.
"""
