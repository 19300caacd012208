"""The plumbing that Esper's scripts share. Each module has one job; its `__all__` is its public part."""

__all__: list[str] = []
