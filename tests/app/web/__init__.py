"""Tests that need a running server. They are a package so as to share one, and one browser."""
