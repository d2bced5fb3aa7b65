"""The kinds of factor. To add a kind, subclass `Factor` in base.py."""
