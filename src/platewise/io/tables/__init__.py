"""Files and data frames as typed columns."""
