"""From passes to frames, to the spool, to the server, without ever stalling the host."""

from layerdiff.transport.outbox import Outbox

__all__ = ["Outbox"]
