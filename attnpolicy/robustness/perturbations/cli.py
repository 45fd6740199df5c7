def perturbations() -> None:
    """Not written yet."""
