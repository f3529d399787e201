"""Work in the background: scheduling, comparing, announcing and taking in the spool."""
