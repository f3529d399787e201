"""`isolate`: judges each module of a candidate on the baseline's tensors.

`driver` runs each side a few times. In each run, `worker` does one `Task`: `keeping` fills a
`bank`, `grafting` hands its rows to the candidate, and `harm` scores the errors that this leaves.
"""
