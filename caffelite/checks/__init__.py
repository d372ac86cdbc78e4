"""Checking a net's gradients, and its engines against each other. Internal."""
