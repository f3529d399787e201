"""From a module's call to a `Pass`. docs/architecture.md follows one tensor through it."""
