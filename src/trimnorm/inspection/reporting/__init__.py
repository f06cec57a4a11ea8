"""An inspection's record as text and as a page."""
