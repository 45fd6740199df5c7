def compare() -> None:
    """Not written yet."""
