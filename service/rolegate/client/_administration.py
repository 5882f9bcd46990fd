class Administration:
    pass


class AsyncAdministration:
    pass
