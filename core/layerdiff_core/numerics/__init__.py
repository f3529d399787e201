"""Formulas and number formats that comparisons and in-process checks share."""
