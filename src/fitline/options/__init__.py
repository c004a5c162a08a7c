"""Immutable fit options. Each validates its fields on construction and names the invalid parameter."""
