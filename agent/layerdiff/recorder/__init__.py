"""Starts and steers a recording. It wires capture, the engines and the transport together."""
