"""The daemon: the asyncio code around the core. docs/architecture.md gives the order of its folders."""
