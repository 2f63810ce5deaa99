"""Tools for looking at data and at a training setup."""
