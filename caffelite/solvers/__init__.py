"""Updating parameters from their gradients. Internal, apart from what `caffelite` exports."""
