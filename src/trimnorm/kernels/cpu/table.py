"""Rows of a job's `table`: what the passes need of each channel."""

# With d = x − CENTRE,
#   z = d·SCALE + SHIFT,   ∂L/∂x = (g − (d·SLOPE + OFFSET))·SCALE, by KEPT_ or DROPPED_ rows.
CENTRE, LOWEST, HIGHEST, SCALE, SHIFT = range(5)
KEPT_SLOPE, KEPT_OFFSET, DROPPED_SLOPE, DROPPED_OFFSET = range(5, 9)
# For codes; see `coding`.
KNEE, SPLIT, PIVOT, BELOW, ABOVE, FIRST_KEPT, LAST_KEPT, LEAST, LARGEST = range(9, 18)
ROWS = 18
