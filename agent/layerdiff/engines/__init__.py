"""Adapters for serving engines. `default` reads every model that none of them claims."""
