"""`trimnorm doctor`"""


def doctor() -> None:
    """Show which backend each device gets and why, check it, and time it against stock."""
    from trimnorm.bench import doctor

    doctor.run()
