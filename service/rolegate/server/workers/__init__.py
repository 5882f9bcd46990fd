"""The serving process, and the supervisor that runs several of them."""
