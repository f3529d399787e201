"""Heatmaps as pure functions of arrays: select, fold, bin, shade. No database, no HTTP."""
