"""Where the first release's pickled models look for the alarm."""

from trimnorm.surgery.alarm import Alarm as Guard  # noqa: F401
