"""How to wait and where a body runs: on a blocking thread, under asyncio or under trio."""
