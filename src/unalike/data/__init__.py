"""Readers for tables, arrays, images and texts, with their preprocessing and their train/test splits."""
