"""Runs machines on asyncio: it carries out the effects of `step`, and decides nothing itself."""
