"""`trimnorm doctor`"""


def doctor() -> None:
    """Show, check and time the backend that each device gets."""
    from trimnorm.bench import doctor

    doctor.run()
