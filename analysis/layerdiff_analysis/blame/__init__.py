"""Which modules add more error than noise explains.

`observe` gathers evidence from the rows, `predict` says how much error healthy code would give,
`detect` tests each tensor for more, and `attribute` names the modules. `noise` holds their numbers.
"""
