"""Snapshots as JSON."""

from clickpen.store.codec import Codec, Unreadable

__all__ = ["Codec", "Unreadable"]
