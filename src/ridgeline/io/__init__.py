"""Reading and writing files. Private."""
