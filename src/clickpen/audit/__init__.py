"""The work of `clickpen audit`: rules judge calls that were made earlier. Nothing here is public.

`auditor` judges one call. `log_reader` and `log` take the calls from a log, and `stored` takes them
from a store.
"""
