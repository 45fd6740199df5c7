def import_policy() -> None:
    """Not written yet."""
