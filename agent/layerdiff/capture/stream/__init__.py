"""The queue, the background thread, and the events of this process's stream."""
