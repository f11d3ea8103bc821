"""Prefill in one kernel with no workspace, for Hopper."""
