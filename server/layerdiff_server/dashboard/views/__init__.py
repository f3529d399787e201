"""The data behind the pages, already cut down to what a screen can show."""
