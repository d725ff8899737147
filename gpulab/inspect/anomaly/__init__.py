"""The hunt for the first NaN."""
