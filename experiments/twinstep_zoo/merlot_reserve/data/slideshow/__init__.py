"""Holds the built-in videos. The README beside this file has the credits."""
