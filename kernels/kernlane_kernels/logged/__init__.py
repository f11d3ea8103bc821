"""Decoding against a frozen state and a short log of recent tokens, so that most steps write no state."""
