"""Runs a module's or an operator's call again, on copies, without touching the host's state.

`module_call` or `operator_call` copies a call, `sandbox` runs it again, and `reproducer` saves it.
"""
