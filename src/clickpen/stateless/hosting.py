"""Re-exports `Ran` for `clickpen.testing.outcomes`."""

from clickpen.stateless.server import Ran as Ran
