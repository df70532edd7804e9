"""Runs in a database, and snapshots as JSON."""

from clickpen.store.codec import Codec
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.history import RunInfo, Step
from clickpen.store.store import Store

__all__ = ["Codec", "RunInfo", "Step", "Store", "StoreError", "Unreadable"]
