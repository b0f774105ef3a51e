"""Lightweight and dynamic convolutions."""
