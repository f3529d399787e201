"""What each row shows, before any model of noise is applied."""
