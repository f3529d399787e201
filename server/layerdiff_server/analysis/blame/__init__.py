"""Stage 4: which modules add more error than noise explains."""
