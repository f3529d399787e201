"""From a module's call to a `Pass`.

On the caller's thread: `intercept` -> `passes` -> `tape`, which `forms` tells how to cut rows.
On the background thread: `writer` -> `assemble` (`edges`, `layouts`, `thinning`) -> transport.
"""
