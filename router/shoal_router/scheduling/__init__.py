"""Decides what each step computes. A state machine with no IO, clock or text."""
