"""How often `isolate` names the cause of a fault."""
