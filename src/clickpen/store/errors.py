"""The errors that a store raises."""


class StoreError(Exception):
    """The database could not be used: it is locked, full, damaged, out of reach, or too new."""


class Unreadable(ValueError):
    """The stored data does not fit the current machine. Nothing was changed."""


class NewerVersion(Unreadable):
    """A flow is stored with a higher `data_version` than this code has."""
