"""What can go wrong with a store."""


class StoreError(Exception):
    """The database could not be used: it is locked, full, damaged, out of reach, or too new."""


class Unreadable(ValueError):
    """What is stored does not fit the machine as it is now. Nothing was changed."""
