"""Reading files of format version 1, and bringing what they hold to the current layout."""
