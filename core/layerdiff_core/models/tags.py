"""The tags that layerdiff gives a meaning."""

ASIDE_TAG = "aside"  # the run serves another, and is not judged against the project's baseline
NOISE_TAG = "noise-of-"  # with a baseline's id: the run is that baseline's noise run
