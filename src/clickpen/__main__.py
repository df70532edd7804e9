"""The entry point of `python -m clickpen`."""

from clickpen.cli import main

main()
