"""Settings, and the syntaxes that people type into them."""
